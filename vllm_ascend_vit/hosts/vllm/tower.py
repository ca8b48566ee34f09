"""Our forward pass on the modules of vLLM's tower."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget

from vllm_ascend_vit.planning.shape import TowerShape
from vllm_ascend_vit.tower.qwen3_vl import TANH_GELU, describe
from vllm_ascend_vit.tower.runner import Grids, Runner


class TowerForward:
    def __init__(self, visual: Any, vllm_config: VllmConfig) -> None:
        config, group = vllm_config.model_config.hf_config.vision_config, get_tp_group()
        self._visual, self._vllm_config = visual, vllm_config
        self._runner = Runner(TowerShape.from_config(config), group.device_group, group.cpu_group)
        self.setup = self._runner.setup(visual.device, visual.dtype)
        self._gelu = self.setup.kernels.gelu.run if config.hidden_act == TANH_GELU else None
        self._being_profiled = not vllm_config.model_config.multimodal_config.skip_mm_profiling

    def __call__(self, x: Tensor, grid_thw: Grids) -> Tensor:
        if self.setup.group is not None:
            # vllm-ascend can destroy the device's group to sleep or to recover from a fault, and make a new one.
            self.setup = self.setup._replace(group=get_tp_group().device_group)
        # 0.36 sends raw bytes and normalises them on the device.
        normalize = getattr(self._visual, "input_norm", Tensor.to)
        parts = describe(self._visual, self._runner.shape, self._gelu, normalize)
        result = self._runner(self.setup, parts, x, grid_thw)
        if self._being_profiled:
            self._being_profiled = False
            self._show_worst_case(x, result)
        return result

    def _show_worst_case(self, x: Tensor, result: Tensor) -> None:
        """vLLM sizes the KV cache by its dummy batch's peak, but a later batch may be larger or get a hungrier plan."""
        budget = MultiModalBudget(self._vllm_config, MULTIMODAL_REGISTRY).get_encoder_budget()
        most_patches = max(len(x), budget * self._runner.shape.merge_unit)
        larger_input_and_result = (x.nbytes + result.nbytes) * (most_patches - len(x)) // len(x)
        result.new_empty(self._runner.peak_bytes(self.setup, most_patches) + larger_input_and_result, dtype=torch.uint8)
