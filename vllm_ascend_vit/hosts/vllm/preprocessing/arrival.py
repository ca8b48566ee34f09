"""In a worker: compact patches become the input that vLLM's model expects."""

from contextlib import suppress
from math import nan, prod
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from vllm_ascend_vit.hosts.vllm.preprocessing.deferral import PIXEL_KEYS
from vllm_ascend_vit.hosts.vllm.preprocessing.transport import PATCH_KEYS, unpack
from vllm_ascend_vit.media.compact import PatchBatch
from vllm_ascend_vit.tower.parts import Values

_STOCK_KEYS = {PATCH_KEYS[modality]: key for modality, key in PIXEL_KEYS.items()}


def stock_inputs(inputs: dict[str, Any], visual: Any, tower_unpacks: bool) -> dict[str, Any]:
    """If our tower takes its own rows, the model only hands it a token of the right shape."""

    def pixel_values(items: list[Any]) -> Tensor:
        batch = PatchBatch([unpack(item) for item in items])
        return _carrier(batch, batch.shape, visual) if tower_unpacks else batch.whole(visual.device, visual.dtype)

    return {
        _STOCK_KEYS.get(key, key): pixel_values(value) if key in _STOCK_KEYS else value for key, value in inputs.items()
    }


def carried_by(values: Tensor) -> Values:
    return vars(values).get("carried", values)


def _carrier(carried: Any, shape: Any, visual: Any) -> Tensor:
    carrier = torch.full((), nan, dtype=visual.dtype, device=visual.device).expand(shape)
    vars(carrier)["carried"] = carried
    return carrier


def reaches_tower_untouched(model: Any, visual: Any, patch_values: int) -> bool:
    """Whether the model passes `pixel_values` on as it gets them."""
    grid = (1, 4, 4)
    for modality, key in PIXEL_KEYS.items():
        carrier = _carrier(None, (prod(grid), patch_values), visual)
        with patch.object(visual, "forward", side_effect=LookupError) as forward, suppress(Exception):
            model.embed_multimodal(**{key: carrier, f"{modality}_grid_thw": torch.tensor([grid], device="cpu")})
        if not any(one is carrier for call in forward.call_args_list for one in (*call.args, *call.kwargs.values())):
            return False
    return True
