"""A sequence-parallel Qwen3-VL vision tower and a fused mrope."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_ascend_vit.hosts.transformers.accelerate import accelerate
    from vllm_ascend_vit.hosts.transformers.vision_tower import VisionTower
    from vllm_ascend_vit.ops.mrope import mrope, mrope_

__version__ = "0.1.0"
__all__ = ["VisionTower", "accelerate", "mrope", "mrope_"]

PREFIX = "VLLM_ASCEND_VIT_"
"""Of our environment variables."""

# vLLM imports every plugin in every process, so torch and transformers load only when a name is used.
_HOMES = {
    "VisionTower": "hosts.transformers",
    "accelerate": "hosts.transformers",
    "mrope": "ops.mrope",
    "mrope_": "ops.mrope",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]
