"""What each family is asked, and what transformers answers."""

import numpy as np
import torch
from transformers import AutoModelForMultimodalLM, AutoProcessor

from tests.serving.recording import NEW_TOKENS, PROMPTS
from vllm_ascend_vit.media.sound import SAMPLE_RATE


def _sound(seed, seconds):
    """Noise whose loudness and pitch change ten times a second, so that no two rows of the encoder are alike."""
    random, samples = np.random.default_rng(seed), round(seconds * SAMPLE_RATE)
    loudness, pitch = random.uniform(size=(2, samples // 1600 + 1)).repeat(1600, axis=1)[:, :samples]
    wave = loudness * np.sin(pitch.cumsum()) + 0.05 * random.standard_normal(samples)
    return (2**14 * wave).astype(np.int16)


# The encoder convolves a second at a time into 13 rows, and attends within windows of eight seconds.
SOUNDS = {
    "long recording": [_sound(0, 19.37), "Who is that?"],  # two whole windows, and one that ends inside a second
    "several recordings": [_sound(1, 8), "then", _sound(2, 1.5), _sound(3, 9.01), "Which is louder?"],
}
TEXT = {"text": PROMPTS["text"]}
MIXED = {"image and recording": [PROMPTS["video"][0][0], _sound(4, 2.2), "Do they match?"]}


def prompts_for(family):
    if family == "qwen3_asr":
        return SOUNDS | TEXT
    return PROMPTS | SOUNDS | MIXED if family == "qwen3_omni_moe" else PROMPTS


def _content(part):
    if isinstance(part, np.ndarray):
        return {"type": "audio", "audio": part.astype(np.float32) / 2**15}
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}


def transformers_logprobs(checkpoint, parts):
    model = AutoModelForMultimodalLM.from_pretrained(checkpoint, dtype=torch.float32)
    inputs = AutoProcessor.from_pretrained(checkpoint).apply_chat_template(
        [{"role": "user", "content": list(map(_content, parts))}], tokenize=True, return_dict=True, return_tensors="pt"
    )
    output = getattr(model, "thinker", model).generate(
        **inputs, max_new_tokens=NEW_TOKENS, eos_token_id=None, output_logits=True, return_dict_in_generate=True
    )
    return torch.cat(output.logits).log_softmax(-1).numpy()
