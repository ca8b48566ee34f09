"""What each family is asked."""

import numpy as np

from tests.serving.recording import PROMPTS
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
