"""The options of vllm-ascend's tutorial commands, on small models and two ranks. docs/recipes.md has the results."""

import os
import shlex
from typing import NamedTuple

import pytest
import torch

from tests.ascend.w8a8 import STATIC, calibrate, quantised_checkpoint
from tests.ascend.worker import VENDOR_KERNELS, engine_config, load_model, small_checkpoint
from tests.support.families import ORIGINAL_ASR
from vllm_ascend_vit.settings import settings
from vllm_ascend_vit.tools.ranks import PRELOADED, RankPool

PRELOADED.append("tests.ascend.preloaded")

GRAPHS = """--compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}'"""
ONE_IMAGE = "--mm-processor-cache-gb 0 --limit-mm-per-prompt.image 1 --limit-mm-per-prompt.video 0"
YARN = '{"rope_parameters": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}}'
YES_OR_NO = (
    '{"architectures": ["Qwen3VLForSequenceClassification"], "classifier_from_token": ["n", "y"],'
    ' "is_original_qwen3_reranker": true}'
)


class Recipe(NamedTuple):
    family: str
    options: str
    parts: tuple[str, ...] = ("tower", "mrope")


RECIPES = {
    "Qwen3-VL dense": Recipe(
        "qwen3_vl", f"--no-enable-prefix-caching --async-scheduling --mm-processor-cache-gb 0 {GRAPHS}"
    ),
    "Qwen3-VL MoE, W8A8": Recipe(
        "qwen3_vl_moe",
        f"--quantization ascend --enable-expert-parallel --no-enable-prefix-caching {ONE_IMAGE} {GRAPHS}"
        """ --additional-config '{"enable_fused_mc2": 1}'""",
    ),
    "Qwen3-VL-Embedding": Recipe("qwen3_vl", "--runner pooling"),
    "Qwen3-VL-Reranker": Recipe("qwen3_vl", f"--runner pooling --hf_overrides '{YES_OR_NO}'"),
    "Qwen3.5, W8A8": Recipe(
        "qwen3_5",
        f"--quantization ascend --no-enable-prefix-caching {GRAPHS}"
        """ --speculative-config '{"method": "qwen3_5_mtp", "num_speculative_tokens": 3, "enforce_eager": true}'"""
        """ --additional-config '{"enable_cpu_binding": true}'""",
    ),
    "Qwen3-Omni, W8A8": Recipe(
        "qwen3_omni_moe",
        f"--quantization ascend --enable-expert-parallel --no-enable-prefix-caching {GRAPHS}"
        """ --additional-config '{"weight_nz_mode": 2}'""",
        ("tower", "audio encoder", "mrope"),
    ),
    "Qwen3-Omni, YaRN": Recipe(
        "qwen3_omni_moe", f"--hf-overrides '{YARN}' {GRAPHS}", ("tower", "audio encoder", "mrope")
    ),
    "Qwen3-ASR": Recipe(ORIGINAL_ASR, "--enforce-eager", ("audio encoder", "mrope")),
}


def start(rank, checkpoint, options):
    """The parts that became ours, each after matching vllm-ascend's, and what would compile the language model."""
    os.environ["VLLM_ASCEND_VIT_KERNELS"] = f"{VENDOR_KERNELS},mrope=reference"
    os.environ["VLLM_ASCEND_VIT_ENABLE"] = "required"
    settings.cache_clear()
    config = engine_config(
        checkpoint, "--dtype=bfloat16", f"--tensor-parallel-size={rank.count}", *shlex.split(options)
    )
    model = load_model(config)
    # As the model runner does, before it profiles memory.
    layer = list(config.compilation_config.static_forward_context.values())[-1]
    (getattr(layer, "get_kv_cache_config", None) or layer.get_kv_cache_spec)(config)
    ours = tuple(part for part, outcome in model.takeover.outcomes.items() if outcome.ours)
    return ours, config.compilation_config.backend


@pytest.mark.parametrize("name", RECIPES)
def test_every_part_is_ours(tmp_path, name):
    family, options, parts = RECIPES[name]
    checkpoint = small_checkpoint(tmp_path / "model", family)
    if "--quantization" in options:
        _, seen = calibrate(checkpoint, family)
        checkpoint = quantised_checkpoint(checkpoint, tmp_path / "w8a8", seen, STATIC, torch.bfloat16)
    with RankPool(2, "cpu") as pool:  # vllm-ascend remembers its options
        for ours, backend in pool.run(start, checkpoint, options):
            assert ours == parts
            assert backend != "inductor"  # under which our mrope would not be tried unless pinned
