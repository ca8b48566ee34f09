"""A tower of a given shape with seeded random weights, for timing without a download."""

from typing import Any

import torch

from vllm_ascend_vit.hosts.transformers.checkpoint import empty_tower
from vllm_ascend_vit.hosts.transformers.models import AUDIO, MODEL_TYPES, VISION
from vllm_ascend_vit.planning.shape import AudioShape, TowerShape, VisionShape

_MODEL_TYPES = {"qwen3_vl": "qwen3_vl", "qwen2_5_vl": "qwen2_5_vl", "qwen3_audio": "qwen3_omni_moe"}


def _tower_class(shape: TowerShape) -> Any:
    kind = MODEL_TYPES[_MODEL_TYPES[shape.family]]
    return kind.load(kind.towers[AUDIO if isinstance(shape, AudioShape) else VISION])


def tower_config(shape: TowerShape) -> Any:
    return _tower_class(shape).config_class(**config_fields(shape))


def config_fields(shape: Any) -> dict[str, Any]:
    return _audio(shape) if isinstance(shape, AudioShape) else _vision(shape)


def _vision(shape: VisionShape) -> dict[str, Any]:
    fields = {
        "depth": shape.depth,
        "num_heads": shape.heads,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_size,
        "out_hidden_size": shape.out_size,
        "hidden_act": shape.activation,
        "patch_size": shape.patch_size,
        "temporal_patch_size": shape.temporal_patch_size,
        "in_channels": shape.channels,
        "spatial_merge_size": shape.merge_size,
    }
    if shape.family == "qwen3_vl":
        return fields | {"deepstack_visual_indexes": list(shape.deepstack)}
    full_blocks = [block for block in range(shape.depth) if block not in shape.window_blocks]
    return fields | {"fullatt_block_indexes": full_blocks, "window_size": shape.window_side * shape.patch_size}


def _audio(shape: AudioShape) -> dict[str, Any]:
    return {
        "encoder_layers": shape.depth,
        "encoder_attention_heads": shape.heads,
        "d_model": shape.width,
        "encoder_ffn_dim": shape.mlp_size,
        "output_dim": shape.out_size,
        "activation_function": shape.activation,
        "num_mel_bins": shape.mel_bins,
        "downsample_hidden_size": shape.channels,
        "n_window": shape.chunk_steps // 2,
        "n_window_infer": shape.chunk_steps * shape.frame_chunks,
    }


def random_tower(shape: TowerShape, dtype: torch.dtype, device: torch.device) -> Any:
    """The same weights in every process. Matrices have unit gain, so attention is not flat."""
    tower = empty_tower(_tower_class(shape), tower_config(shape), device)
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, empty in tower.state_dict().items():
        spread = (3 / empty[0].numel()) ** 0.5 if empty.ndim > 1 else 0.1
        centre = float(empty.ndim == 1 and name.endswith("weight"))
        values = torch.empty(empty.shape).uniform_(centre - spread, centre + spread, generator=generator)
        weights[name] = values.to(device, dtype)
    tower.load_state_dict(weights, assign=True)
    return tower
