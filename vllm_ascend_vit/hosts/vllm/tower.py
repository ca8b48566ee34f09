"""Our forward pass on the modules of vLLM's tower."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group

from vllm_ascend_vit.devices import DEVICES
from vllm_ascend_vit.planning.shape import TowerShape
from vllm_ascend_vit.tower.qwen3_vl import TANH_GELU, describe
from vllm_ascend_vit.tower.runner import Grids, Runner


def device_obstacle(device: torch.device) -> str | None:
    return None if device.type in DEVICES else f"{device.type} devices are not supported"


def tower_obstacle(vllm_config: VllmConfig) -> str | None:
    """Why vLLM must keep its own tower, or None."""
    if vllm_config.lora_config and vllm_config.lora_config.enable_tower_connector_lora:
        return "tower LoRA maps adapters over the whole batch"
    if vllm_config.compilation_config.cudagraph_mm_encoder:
        return "encoder graphs give the ranks different images"
    if vllm_config.compilation_config.compile_mm_encoder:
        return "compile_mm_encoder asks for vLLM's compiled blocks"
    if vllm_config.model_config.multimodal_config.mm_encoder_attn_dtype:
        return "mm_encoder_attn_dtype asks for vLLM's quantised attention"
    return device_obstacle(torch.get_default_device())


class TowerForward:
    def __init__(self, visual: Any, vllm_config: VllmConfig) -> None:
        config, group = vllm_config.model_config.hf_config.vision_config, get_tp_group()
        self._visual = visual
        self._runner = Runner(TowerShape.from_config(config), group.device_group, group.cpu_group)
        self.setup = self._runner.setup(visual.device, visual.dtype)
        self._gelu = self.setup.kernels.gelu.run if config.hidden_act == TANH_GELU else None
        self._step_tokens = vllm_config.scheduler_config.max_num_encoder_input_tokens
        self._being_profiled = not vllm_config.model_config.multimodal_config.skip_mm_profiling

    def __call__(self, x: Tensor, grid_thw: Grids) -> Tensor:
        # 0.36 sends raw bytes and normalises them on the device.
        normalize = getattr(self._visual, "input_norm", Tensor.to)
        parts = describe(self._visual, self._runner.shape, self._gelu, normalize)
        result = self._runner(self.setup, parts, x, grid_thw)
        if self._being_profiled:
            self._being_profiled = False
            self._show_worst_case(result, len(x))
        return result

    def _show_worst_case(self, result: Tensor, patches: int) -> None:
        """vLLM sizes the KV cache by the peak of its first batch, but a later batch may get a hungrier plan."""
        most_patches = max(patches, self._step_tokens * self._runner.shape.merge_unit)
        result.new_empty(self._runner.peak_bytes(self.setup, most_patches), dtype=torch.uint8)
