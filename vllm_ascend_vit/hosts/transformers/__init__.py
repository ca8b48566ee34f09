"""The tower for transformers' checkpoints and models."""

from vllm_ascend_vit.hosts.transformers.accelerate import accelerate
from vllm_ascend_vit.hosts.transformers.vision_tower import VisionTower

__all__ = ["VisionTower", "accelerate"]
