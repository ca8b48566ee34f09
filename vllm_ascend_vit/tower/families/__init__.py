"""Each family's layers, described once for transformers and vLLM."""

from typing import Any

from torch import Tensor

from vllm_ascend_vit.tower.families import qwen2_5_vl, qwen3_audio, qwen3_vl
from vllm_ascend_vit.tower.forward import Setup
from vllm_ascend_vit.tower.parts import Parts

_FAMILIES = {"qwen3_vl": qwen3_vl, "qwen2_5_vl": qwen2_5_vl, "qwen3_audio": qwen3_audio}


def describe(tower: Any, setup: Setup) -> Parts:
    return _FAMILIES[setup.cost.shape.family].describe(tower, setup.cost.shape, setup)


def float_weight(tower: Any, family: str) -> Tensor:
    """A weight that is neither quantised nor packed, and so tells a transformers tower's device and dtype."""
    return tower.get_parameter(_FAMILIES[family].FLOAT_WEIGHT)
