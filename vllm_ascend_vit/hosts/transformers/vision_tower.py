"""The vision tower on its own."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_ascend_vit.devices import device_for, find_device
from vllm_ascend_vit.hosts.transformers.adapter import Adapter
from vllm_ascend_vit.hosts.transformers.checkpoint import load_tower
from vllm_ascend_vit.hosts.transformers.config import Model
from vllm_ascend_vit.hosts.transformers.packing import pack
from vllm_ascend_vit.models import kind_of
from vllm_ascend_vit.ops.selfcheck import require_supported_dtype
from vllm_ascend_vit.tower.runner import Grids


class VisionTower:
    """A model's vision tower over the ranks of a group, for inference. It owns its weights and repacks them."""

    def __init__(self, visual: Any, group: ProcessGroup | None = None) -> None:
        """Takes over `visual`, a transformers vision model, which is of no further use to the caller."""
        self.adapter = Adapter(visual, group)
        self.shape = self.adapter.runner.shape
        self.device: torch.device = self.adapter.weight().device
        self.dtype: torch.dtype = self.adapter.weight().dtype
        kind = device_for(self.device)
        # The ranks exchange activations, so if one of them has to compute in float32, all do.
        if self.adapter.runner.agree({"dtype": self.dtype}, self.device, vote=kind.emulates(self.dtype)):
            visual.float()
            self.adapter.result_dtype = self.dtype
        pack(visual, kind_of(self.shape).activated_linear, kind, self.adapter.setup().dtype)

    @classmethod
    def from_pretrained(
        cls,
        model: Model,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cpu",
        group: ProcessGroup | None = None,
    ) -> "VisionTower":
        """Read only the vision weights of a folder or hub checkpoint. All ranks of `group` must call this."""
        require_supported_dtype(dtype)
        find_device(str(device).partition(":")[0])
        return cls(load_tower(model, dtype, torch.device(device)), group)

    def __call__(self, pixel_values: Tensor, grid_thw: Grids) -> Tensor:
        """[patches / 4, out_hidden * (1 + deepstack levels)]. Every rank gives and gets the whole batch."""
        return self.adapter(pixel_values, grid_thw)
