"""The reference of the other tests: stock vLLM on the CPU stand-in. It must be right, and hold nothing of ours."""

import pytest

from tests.models.families.servers import Setup
from tests.serving.recording import assert_same_logprobs, transformers_logprobs
from tests.support.families import FAMILIES

SETUPS = [Setup("0.36", family, stock=True) for family in FAMILIES]
# The two hosts sample a video's frames in their own ways, and transformers' Qwen3-ASR takes one recording a prompt.
COMPARABLE = [
    (setup, prompt)
    for setup in SETUPS
    for prompt in setup.prompts
    if prompt != "video" and (setup.family, prompt) != ("qwen3_asr", "several recordings")
]


@pytest.mark.parametrize(("setup", "prompt"), COMPARABLE, ids=str)
def test_logprobs_match_transformers(recordings, checkpoints, setup, prompt):
    reply = recordings[setup].result().replies[prompt]
    assert_same_logprobs(reply, transformers_logprobs(checkpoints[setup.layout], setup.prompts[prompt], reply.tokens))


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_nothing_of_ours_runs(recordings, setup):
    for reply in recordings[setup].result().replies.values():
        assert reply.our_operators() == set()
