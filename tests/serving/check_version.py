"""`make test-version`: on any release of vLLM, two ranks with the plugin answer as stock does, with our parts on."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving.recording import MROPE, PROMPTS, ROTARY_PACK, assert_same_logprobs, record
from tests.support.environments import PYTHONS
from vllm_ascend_vit.tools.server import STOCK

(VERSION,) = PYTHONS


@pytest.fixture(scope="module")
def recordings(checkpoints):
    ours = {"VLLM_ASCEND_VIT_ENABLE": "required", "VLLM_ASCEND_VIT_PLAN": "shared"}
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda env: record(checkpoints["dense"], VERSION, tp=2, env=env), (ours, STOCK)))


@pytest.mark.parametrize("prompt", PROMPTS)
def test_logprobs_match_stock(recordings, prompt):
    ours, stock = (recording.replies[prompt] for recording in recordings)
    print(f"largest difference, {prompt}: {abs(ours.logprobs - stock.logprobs).max():.1e}")
    assert_same_logprobs(ours, stock.logprobs)
    assert stock.our_operators() == set()


@pytest.mark.parametrize("prompt", PROMPTS)
def test_our_parts_ran_on_both_ranks(recordings, prompt):
    for calls in recordings[0].replies[prompt].calls:
        assert calls[MROPE]
        assert bool(calls[ROTARY_PACK]) == (prompt != "text")


def test_the_parts_were_chosen_before_the_first_request(recordings):
    assert re.search(r"is on: our tower \(2 rank.*, our mrope", recordings[0].startup_log)
