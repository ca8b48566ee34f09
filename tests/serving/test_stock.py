"""The reference of the other tests: stock vLLM on the CPU stand-in. It must be right, and hold nothing of ours."""

import pytest

from tests.serving.recording import PROMPTS, assert_same_logprobs, transformers_logprobs
from tests.support.environments import PYTHONS

pytestmark = [pytest.mark.parametrize("kind", ["dense", "moe"]), pytest.mark.parametrize("version", PYTHONS)]


# Not the video: vLLM and transformers each sample and time its frames in their own way.
@pytest.mark.parametrize("prompt", ["one image", "several images", "text"])
def test_logprobs_match_transformers(stock, checkpoints, version, kind, prompt):
    reply = stock(version, kind).replies[prompt]
    assert_same_logprobs(reply, transformers_logprobs(checkpoints[kind], PROMPTS[prompt], reply.tokens))


def test_nothing_of_ours_runs(stock, version, kind):
    recording = stock(version, kind)
    assert "vllm-ascend-vit is off: VLLM_ASCEND_VIT_ENABLE" in recording.startup_log
    assert " is on:" not in recording.startup_log
    for reply in recording.replies.values():
        assert reply.our_operators() == set()
