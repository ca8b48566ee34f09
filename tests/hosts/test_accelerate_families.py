"""`generate` on each family's whole model, from its own processor's output."""

import numpy as np
import pytest
from transformers import AutoProcessor

from tests.hosts.test_accelerate import logits
from tests.support.families import FAMILIES, family_checkpoint
from tests.support.family_towers import load_model
from tests.support.observers import Observer
from tests.support.towers import relative_error
from vllm_ascend_vit import accelerate
from vllm_ascend_vit.settings import Settings


def prompt(checkpoint, family):
    rng, text, media = np.random.default_rng(0), "", {}
    if family != "qwen3_asr":
        text += "<|vision_start|><|image_pad|><|vision_end|>"
        media["images"] = [rng.integers(256, size=(160, 224, 3), dtype=np.uint8)]
    if family in ("qwen3_asr", "qwen3_omni_moe"):
        text += "<|audio_start|><|audio_pad|><|audio_end|>"
        media["audio"] = [rng.standard_normal(150_000, dtype=np.float32)]
    return dict(AutoProcessor.from_pretrained(checkpoint)(text=[text + "What?"], **media, return_tensors="pt"))


def generate_on(group, checkpoint, family, inputs):
    model = accelerate(load_model(checkpoint, family), group=group)
    for name in {"visual", "audio_tower"} & dict(model.model.named_children()).keys():
        getattr(model.model, name).forward.adapter.runner.settings = Settings(plan="shared")
    with Observer() as observer:
        return logits(model, inputs), len(observer.exchanges())


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_works_as_before(groups, tmp_path, family):
    checkpoint = family_checkpoint(tmp_path, family)
    inputs = prompt(checkpoint, family)
    wanted = logits(load_model(checkpoint, family), inputs)
    # Each tower opens the links once, then exchanges twice a full block.
    exchanges = {"qwen2_5_vl": 5, "qwen3_asr": 5, "qwen3_omni_moe": 12}.get(family, 7)
    for got, made in groups.run(2, generate_on, checkpoint, family, inputs):
        assert relative_error(got, wanted) < 1e-4
        assert made == exchanges
