"""`vllm serve` on the accelerator with vLLM's defaults, and so with its compiler, graphs and model runner."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.serving.recording import PROMPTS, VOCABULARY, logprobs_of, plans_in, transformers_logprobs
from tests.support import tables
from tests.support.checkpoints import random_checkpoint
from vllm_ascend_vit.devices import find_device
from vllm_ascend_vit.tools.server import STOCK, serve

RANKS = min(find_device().count() or 1, 2)
OURS = {"VLLM_ASCEND_VIT_ENABLE": "required", "VLLM_ASCEND_VIT_LOG_PLANS": "1"}
SIDES = {"stock": STOCK, "ours": OURS, "our mrope": OURS | {"VLLM_ASCEND_VIT_KERNELS": "mrope=triton"}}
COMPARABLE = ["one image", "several images", "text"]


def serve_here(model, env, *args):
    return serve(model, tp=RANKS, compiled=True, threads=2, args=["--gpu-memory-utilization", 0.1, *args], env=env)


def replies(checkpoint, side):
    with serve_here(checkpoint, SIDES[side], "--max-logprobs", VOCABULARY, "--return-tokens-as-token-ids") as server:
        return {name: logprobs_of(server, parts, VOCABULARY) for name, parts in PROMPTS.items()}, server.log


def answers(examples):
    with serve_here(tables.READER, SIDES["our mrope"]) as server, ThreadPoolExecutor(8) as clients:
        return list(clients.map(lambda example: server.ask(example.picture, example.question), examples))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def served(checkpoint):
    with ThreadPoolExecutor(4) as pool:
        reader = pool.submit(answers, tables.held_out(96))
        return {side: pool.submit(replies, checkpoint, side) for side in SIDES} | {"reader": reader}


@pytest.mark.parametrize("side", ["ours", "our mrope"])
def test_our_parts_ran(served, side):
    _, log = served[side].result()
    print(*(line for line in log.splitlines() if "vllm-ascend-vit" in line or "Model Runner" in line), sep="\n")
    assert f"is on: our tower ({RANKS} rank" in log
    assert " dropped " not in log
    assert side == "ours" or "our mrope (mrope=triton)" in log
    assert (224 // 16) * (352 // 16) in {plan.total for plan in plans_in(log)}


@pytest.mark.parametrize("side", ["ours", "our mrope"])
def test_logprobs_are_as_near_to_transformers_as_stocks(checkpoint, served, side):
    """In bfloat16 against float32, over every step. transformers is given each server's own tokens."""

    def error(side):
        got, _ = served[side].result()
        wanted = {name: transformers_logprobs(checkpoint, PROMPTS[name], got[name][0]) for name in COMPARABLE}
        return np.sqrt(np.mean([(got[name][1] - wanted[name]) ** 2 for name in COMPARABLE]))

    print(f"root mean square: {side} {error(side):.4f}, stock {error('stock'):.4f}")
    assert error(side) <= 1.25 * error("stock") < 0.1


@pytest.mark.parametrize("side", ["ours", "our mrope"])
def test_a_videos_first_token_matches_stock(served, side):
    got, wanted = (served[one].result()[0]["video"][1][0] for one in (side, "stock"))
    assert np.sqrt(np.mean((got - wanted) ** 2)) < 0.05


def test_concurrent_requests_each_get_their_own_answer(served):
    assert served["reader"].result() == [example.answer for example in tables.held_out(96)]
