"""Real servers answer as stock vLLM and transformers do, and each step takes the path that its length calls for."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from tests.models.sequence_parallel.checkpoints import ADAPTER, BUILDERS, adapt
from tests.models.sequence_parallel.recording import (
    DECODING_BATCH,
    NEW_TOKENS,
    PICTURE,
    PICTURE_PROMPTS,
    PROMPTS,
    THRESHOLD,
    record,
)

REDUCE_SCATTER, ALL_GATHER = "vllm_ascend_vit::reduce_scatter", "vllm_ascend_vit::all_gather"
ALL_REDUCE = "gloo:all_reduce"
TOLERANCE = 1e-4


class Setup(NamedTuple):
    kind: str
    version: str
    tp: int
    mode: str
    lora: bool = False
    stock: bool = False

    def __str__(self):
        return f"{self.kind}{'+lora' if self.lora else ''}-{self.version}-tp{self.tp}-{self.mode}"

    @property
    def sees_pictures(self):
        return self.kind in ("dense", "moe")

    @property
    def prompts(self):
        return PROMPTS | (PICTURE_PROMPTS if self.sees_pictures else {})


# Starting a server is the whole cost, so each decoder runs eager and compiled and on both versions, but not in every
# combination. Text-only Qwen3 has the dense model's decoder. SmolLM2 is a Llama, which 0.23 implements itself and 0.36
# takes from transformers. The slowest come first.
SETUPS = [
    Setup("dense", "0.36", 2, "inductor"),
    Setup("smollm2", "0.36", 3, "eager"),
    Setup("dense", "0.23", 4, "eager"),
    Setup("moe", "0.36", 2, "piecewise"),
    Setup("llama", "0.36", 2, "piecewise"),
    Setup("llama", "0.23", 2, "piecewise"),
    Setup("moe", "0.23", 2, "eager"),
    Setup("qwen3", "0.36", 2, "eager", lora=True),
]
# In float32, versions, ranks and compilation change only the rounding, so one stock server speaks for a model.
STOCK = {
    "dense": Setup("dense", "0.36", 2, "eager", stock=True),
    "smollm2": Setup("smollm2", "0.36", 1, "eager", stock=True),
}


def each(setups):
    return pytest.mark.parametrize("setup", setups, ids=str)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folders = {kind: build(tmp_path_factory.mktemp(kind)) for kind, build in BUILDERS.items()}
    folders[ADAPTER], folders["merged"] = adapt(folders["qwen3"], tmp_path_factory.mktemp("lora"))
    return folders


@pytest.fixture(scope="module")
def recorded(request, checkpoints):
    """A setup's recording. The servers that the selected tests need run two at a time."""

    def run(setup):
        lora = {"args": ["--enable-lora", "--lora-modules", f"{ADAPTER}={checkpoints[ADAPTER]}"], "model_name": ADAPTER}
        arguments = checkpoints[setup.kind], setup.version, setup.tp, setup.mode, setup.prompts
        return record(*arguments, stock=setup.stock, **(lora if setup.lora else {}))

    selected = [item.callspec.params["setup"] for item in request.session.items if "recorded" in item.fixturenames]
    needed = [setup for setup in SETUPS if setup in selected]
    needed += [stock for kind, stock in STOCK.items() if any(setup.kind == kind for setup in needed)]
    with ThreadPoolExecutor(2) as pool:
        futures = {setup: pool.submit(run, setup) for setup in needed}
    return lambda setup: futures[setup].result()


@cache
def load(auto_class, folder):
    return auto_class.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def transformers_logprobs(folder, setup, tokens):
    """[tokens - 1, vocabulary]: what follows each token but the last."""
    ids, inputs = torch.tensor([tokens]), {}
    model = load(AutoModelForImageTextToText if setup.sees_pictures else AutoModelForCausalLM, folder)
    if setup.sees_pictures and (is_picture := ids == model.config.image_token_id).any():
        pixels = AutoProcessor.from_pretrained(folder).image_processor(PICTURE, return_tensors="pt")
        inputs = dict(pixels, mm_token_type_ids=is_picture.long())
    return model(ids, **inputs).logits[0, :-1].log_softmax(-1).numpy()


@each([setup for setup in SETUPS if setup.kind in STOCK])
def test_logprobs_match_stock(recorded, setup):
    for name, reply in recorded(setup).replies.items():
        expected = recorded(STOCK[setup.kind]).replies[name]
        assert not expected.activity.rows_given_to(REDUCE_SCATTER)
        assert reply.tokens == expected.tokens, name
        np.testing.assert_allclose(reply.logprobs, expected.logprobs, rtol=0, atol=TOLERANCE, err_msg=name)


@each([setup for setup in SETUPS if setup.kind not in STOCK])
def test_logprobs_match_transformers(recorded, checkpoints, setup):
    for name, reply in recorded(setup).replies.items():
        expected = transformers_logprobs(checkpoints["merged" if setup.lora else setup.kind], setup, reply.tokens)
        assert reply.tokens[-NEW_TOKENS:] == expected[-NEW_TOKENS:].argmax(-1).tolist(), name
        chosen = expected[np.arange(len(expected)), reply.tokens[1:]]
        np.testing.assert_allclose(reply.logprobs, chosen, rtol=0, atol=TOLERANCE, err_msg=name)


def sums_a_step(checkpoint):
    return 2 * AutoConfig.from_pretrained(checkpoint).get_text_config().num_hidden_layers


@each(SETUPS)
def test_each_step_takes_the_path_for_its_length(recorded, checkpoints, setup):
    sums = sums_a_step(checkpoints[setup.kind])
    for name, prompt in setup.prompts.items():
        steps = [*prompt.chunks, *[1] * (NEW_TOKENS - 1)]
        long = [tokens for tokens in steps if tokens >= THRESHOLD]
        short = [tokens for tokens in steps if tokens < THRESHOLD]
        activity = recorded(setup).replies[name].activity
        assert activity.rows_given_to(REDUCE_SCATTER) == Counter(long * sums), name
        assert activity.rows_given_to(ALL_GATHER) == Counter([-(-tokens // setup.tp) for tokens in long] * sums), name
        # Every step also sums the token embeddings, whose table is split over the ranks.
        assert activity.rows_given_to(ALL_REDUCE) == Counter(short * sums + steps), name


@each(SETUPS)
def test_decoding_keeps_the_stock_path_however_large_the_batch(recorded, setup):
    activity = recorded(setup).decoding
    assert max(activity.rows_given_to(ALL_REDUCE)) == len(DECODING_BATCH) > THRESHOLD
    assert not activity.rows_given_to(REDUCE_SCATTER)


@each(SETUPS)
def test_the_start_up_line_says_so(recorded, setup):
    state = "on" if setup.sees_pictures else "partly on"
    (line,) = re.findall(rf"vllm-ascend-vit \S+ is {state}: .*", recorded(setup).startup_log)
    assert line.endswith(f"our prefill (sequence-parallel on {setup.tp} ranks in steps of {THRESHOLD} tokens or more)")
    assert ("our tower" in line) == setup.sees_pictures


@each([setup for setup in SETUPS if setup.mode == "piecewise"])
def test_both_paths_are_traced_before_the_first_request(recorded, setup):
    assert recorded(setup).startup_graphs == [2] * setup.tp


@each([setup for setup in SETUPS if setup.mode == "inductor"])
def test_every_step_runs_a_compiled_graph(recorded, setup):
    for name, prompt in setup.prompts.items():
        for calls in recorded(setup).replies[name].activity.calls:
            graphs = sum(count for (called, _), count in calls.items() if "CompiledFxGraph" in called)
            assert graphs == len(prompt.chunks) + NEW_TOKENS - 1, name


@each([SETUPS[0]])
def test_the_ranks_send_no_more_than_stock(recorded, setup):
    assert setup.tp == STOCK[setup.kind].tp
    for name in ("at the threshold", "just over", "a long last chunk"):
        ours, stock = (recorded(side).replies[name].activity.bytes_sent for side in (setup, STOCK[setup.kind]))
        assert 0.95 * stock < ours <= stock, name
