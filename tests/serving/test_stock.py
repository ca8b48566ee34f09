"""The reference of the other tests: stock vLLM on the CPU stand-in. It must be right, and hold nothing of ours."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.serving.recording import NEW_TOKENS, PROMPTS, assert_same_logprobs
from tests.support.environments import PYTHONS

pytestmark = [pytest.mark.parametrize("kind", ["dense", "moe"]), pytest.mark.parametrize("version", PYTHONS)]


# Not the video: vLLM and transformers each sample and time its frames in their own way.
@pytest.mark.parametrize("prompt", ["one image", "several images", "text"])
def test_logprobs_match_transformers(stock, checkpoints, version, kind, prompt):
    processor = AutoProcessor.from_pretrained(checkpoints[kind])
    model = AutoModelForImageTextToText.from_pretrained(checkpoints[kind], dtype=torch.float32)
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in PROMPTS[prompt]
    ]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=True, return_dict=True, return_tensors="pt"
    )
    output = model.generate(
        **inputs, max_new_tokens=NEW_TOKENS, eos_token_id=None, output_logits=True, return_dict_in_generate=True
    )

    assert_same_logprobs(stock(version, kind).replies[prompt], torch.cat(output.logits).log_softmax(-1).numpy())


def test_nothing_of_ours_runs(stock, version, kind):
    recording = stock(version, kind)
    assert "vllm-ascend-vit is off: VLLM_ASCEND_VIT_ENABLE" in recording.startup_log
    assert " is on:" not in recording.startup_log
    for reply in recording.replies.values():
        assert reply.our_operators() == set()
