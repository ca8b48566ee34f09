"""A tower of a given shape with seeded random weights, for timing without a download."""

from typing import Any

import torch
from transformers import Qwen3VLVisionConfig

from vllm_ascend_vit.hosts.transformers.checkpoint import empty_visual
from vllm_ascend_vit.planning.shape import TowerShape


def vision_config(shape: TowerShape) -> Any:
    return Qwen3VLVisionConfig(
        depth=shape.depth,
        num_heads=shape.heads,
        hidden_size=shape.width,
        intermediate_size=shape.mlp_size,
        out_hidden_size=shape.out_size,
        deepstack_visual_indexes=list(shape.deepstack),
        patch_size=shape.patch_size,
        temporal_patch_size=shape.temporal_patch_size,
        in_channels=shape.channels,
        spatial_merge_size=shape.merge_size,
        num_position_embeddings=shape.position_side**2,
    )


def random_visual(shape: TowerShape, dtype: torch.dtype, device: torch.device) -> Any:
    """The same weights in every process. Matrices have unit gain, so attention is not flat."""
    visual = empty_visual(vision_config(shape), device)
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, empty in visual.state_dict().items():
        spread = (3 / empty[0].numel()) ** 0.5 if empty.ndim > 1 else 0.1
        centre = float(empty.ndim == 1 and name.endswith("weight"))
        values = torch.empty(empty.shape).uniform_(centre - spread, centre + spread, generator=generator)
        weights[name] = values.to(device, dtype)
    visual.load_state_dict(weights, assign=True)
    return visual
