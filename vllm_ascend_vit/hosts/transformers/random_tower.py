"""A tower of a given shape with seeded random weights, for timing without a download."""

from typing import Any

import torch

from vllm_ascend_vit.hosts.transformers.checkpoint import empty_tower
from vllm_ascend_vit.hosts.transformers.config import load_class
from vllm_ascend_vit.models import MODEL_TYPES, attribute_of, kind_of
from vllm_ascend_vit.planning.shape import TowerShape


def _tower_class(shape: TowerShape) -> Any:
    kind = MODEL_TYPES[shape.family]
    return load_class(kind, kind.towers[attribute_of(shape)])


def tower_config(shape: TowerShape) -> Any:
    return _tower_class(shape).config_class(**kind_of(shape).config_fields(shape))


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
