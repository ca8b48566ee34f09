"""Each family's towers as transformers loads them, with the real heads, and batches for them."""

from functools import cache
from typing import NamedTuple

import torch
from transformers import AutoModelForMultimodalLM, Qwen3OmniMoeThinkerForConditionalGeneration

from tests.support.families import family_checkpoint


class Tower(NamedTuple):
    family: str
    attribute: str
    heads: int
    head_size: int


TOWERS = {
    "Qwen3.5 0.8B": Tower("qwen3_5", "visual", 12, 64),
    "Qwen3.5 MoE": Tower("qwen3_5_moe", "visual", 16, 72),
    "Qwen2.5-VL": Tower("qwen2_5_vl", "visual", 16, 80),
    "Omni vision": Tower("qwen3_omni_moe", "visual", 16, 72),
    "Omni audio": Tower("qwen3_omni_moe", "audio_tower", 20, 64),
    "ASR 1.7B": Tower("qwen3_asr", "audio_tower", 16, 64),
    "ASR 0.6B": Tower("qwen3_asr", "audio_tower", 14, 64),
}


def tower_checkpoint(folder, tower):
    width = tower.heads * tower.head_size
    if tower.attribute == "visual":
        return family_checkpoint(folder, tower.family, vision={"num_heads": tower.heads, "hidden_size": width})
    return family_checkpoint(folder, tower.family, audio={"encoder_attention_heads": tower.heads, "d_model": width})


def load_model(checkpoint, family, dtype=torch.float32):
    kind = Qwen3OmniMoeThinkerForConditionalGeneration if family == "qwen3_omni_moe" else AutoModelForMultimodalLM
    model, report = kind.from_pretrained(checkpoint, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"]
    return model


@cache
def stock_tower(checkpoint, tower, dtype=torch.float32):
    return getattr(load_model(checkpoint, tower.family, dtype).model, tower.attribute)


def tower_inputs(tower, sizes):
    """From grids, or from recordings' steps."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.tensor(sizes)
    if tower.attribute == "visual":
        values = 6 * (14 if tower.family == "qwen2_5_vl" else 16) ** 2
        return torch.randn(sizes.prod(1).sum(), values, generator=generator), sizes
    if tower.family == "qwen3_omni_moe":
        return torch.randn(128, sizes.sum(), generator=generator), sizes
    steps = -(-int(sizes.max()) // 100) * 100  # the padding is not zeros, and the convolutions see it
    return torch.randn(len(sizes), 128, steps, generator=generator), (torch.arange(steps) < sizes[:, None]).int()
