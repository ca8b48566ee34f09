"""`vllm serve` with the plugin answers as stock vLLM does, and does so with our tower and our mrope."""

import re
from typing import NamedTuple

import numpy as np
import pytest

from tests.serving.recording import MROPE, NEW_TOKENS, PROMPTS, ROTARY_PACK, assert_same_logprobs, plans_in, record
from tests.support.checkpoints import TEXT, VISION


class Setup(NamedTuple):
    version: str
    kind: str
    tp: int
    compiled: bool
    plan: str
    workers: str = "fork"

    def __str__(self):
        return f"{self.version}-{self.kind}-tp{self.tp}-{'compiled' if self.compiled else 'eager'}-{self.plan}"


# Starting a server is the whole cost of these tests, so on each version they cover every pair of model, rank count
# and mode rather than the product. Workers are forked to save time, but for one setup that spawns as vLLM does.
SETUPS = [
    Setup("0.36", "dense", tp=1, compiled=False, plan="auto"),
    Setup("0.36", "dense", tp=2, compiled=True, plan="shared"),
    Setup("0.36", "moe", tp=1, compiled=True, plan="auto"),
    Setup("0.36", "moe", tp=2, compiled=False, plan="whole", workers="spawn"),
    Setup("0.23", "dense", tp=1, compiled=True, plan="auto"),
    Setup("0.23", "dense", tp=2, compiled=False, plan="auto"),
    Setup("0.23", "moe", tp=1, compiled=False, plan="auto"),
    Setup("0.23", "moe", tp=2, compiled=True, plan="shared"),
]


@pytest.fixture(scope="module", params=SETUPS, ids=str)
def config(request):
    return request.param


@pytest.fixture(scope="module")
def ours(config, checkpoints):
    env = {"VLLM_ASCEND_VIT_PLAN": config.plan, "VLLM_ASCEND_VIT_LOG_PLANS": "1"}
    env["VLLM_WORKER_MULTIPROC_METHOD"] = config.workers
    return record(checkpoints[config.kind], config.version, tp=config.tp, compiled=config.compiled, env=env)


@pytest.mark.parametrize("prompt", PROMPTS)
def test_logprobs_match_stock(config, ours, stock, prompt):
    assert_same_logprobs(ours.replies[prompt], stock(config.version, config.kind).replies[prompt].logprobs)


def test_one_line_says_that_the_plugin_is_on(ours):
    assert len(re.findall(r"vllm-ascend-vit \S+ is on:", ours.startup_log)) == 1
    assert "vllm-ascend-vit is off" not in ours.startup_log


def test_two_ranks_of_the_newest_vllm_use_the_accelerators_model_runner(config, ours):
    assert ours.on_gpu_runner == ((config.version, config.tp) == ("0.36", 2))


def test_our_mrope_runs_in_every_layer_of_every_step(config, ours):
    steps = NEW_TOKENS + 1  # the prompt is prefilled in two chunks
    assert [calls[MROPE] for calls in ours.replies["text"].calls] == [steps * TEXT["num_hidden_layers"]] * config.tp


def test_the_language_model_is_compiled_only_when_asked(config, ours):
    for calls in ours.replies["text"].calls:
        assert any("CompiledFxGraph" in name for name in calls) == config.compiled


def test_our_tower_runs_for_pictures_only(ours):
    for prompt, reply in ours.replies.items():
        assert any(calls[ROTARY_PACK] for calls in reply.calls) == (prompt != "text"), prompt


def test_one_image_is_split_as_planned(config, ours):
    reply = ours.replies["one image"]
    ranks, sizes, patches, totals, shared, whole = np.array(sorted(plans_in(reply.log))).T
    assert ranks.tolist() == list(range(config.tp))
    assert set(sizes) == {config.tp}
    assert set(totals) == {patches.sum()} == {(224 // 16) * (352 // 16)}
    if config.plan == "shared":
        assert sorted(shared) == sorted(patches) == [38 * 4, 39 * 4]
    elif config.plan == "whole":
        assert sorted(whole) == sorted(patches) == [0, 77 * 4]
    # The profiler bears the log out: a rank ran every block if it had patches, and none otherwise.
    assert [calls[ROTARY_PACK] for calls in reply.calls] == [VISION["depth"] if count else 0 for count in patches]
