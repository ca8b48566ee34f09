"""Our forward pass on the modules of vLLM's towers."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget

from vllm_ascend_vit.planning.models import shape_from_config
from vllm_ascend_vit.tower.families import describe
from vllm_ascend_vit.tower.runner import Grids, Runner
from vllm_ascend_vit.tower.spectrogram import unpadded_grids


def thinker_config(vllm_config: VllmConfig) -> Any:
    """The configuration that holds the towers'. 0.23 leaves it nested in Qwen3-Omni's and Qwen3-ASR's."""
    config = vllm_config.model_config.hf_config
    return getattr(config, "thinker_config", config)


class _Tower:
    def __init__(self, module: Any, config: Any) -> None:
        group = get_tp_group()
        self._module = module
        self.runner = Runner(shape_from_config(config), group.device_group, group.cpu_group)
        self.setup = self.runner.setup(module.device, module.dtype)

    def __call__(self, values: Tensor, grids: Grids) -> Tensor:
        if self.setup.group is not None:
            # vllm-ascend can destroy the device's group to sleep or to recover from a fault, and make a new one.
            self.setup = self.setup._replace(group=get_tp_group().device_group)
        return self.runner(self.setup, describe(self._module, self.setup), values, grids)

    def worst_case_bytes(self, tokens: int, input_item_size: int) -> int:
        """For a batch of this many tokens, with its input and result."""
        shape = self.runner.shape
        patches = tokens * shape.merge_unit
        result = tokens * shape.embedding_size * self.setup.dtype.itemsize
        return self.runner.peak_bytes(self.setup, patches) + patches * shape.patch_values * input_item_size + result


class Towers:
    """Takes over the forward pass of each tower that a model has built."""

    def __init__(self, model: Any, vllm_config: VllmConfig) -> None:
        self._vllm_config = vllm_config
        self._being_profiled = not vllm_config.model_config.multimodal_config.skip_mm_profiling
        self.by_name: dict[str, _Tower] = {}
        for name, attribute, section, forward in (
            ("tower", "visual", "vision_config", self._see),
            ("audio encoder", "audio_tower", "audio_config", self._hear),
        ):
            module = getattr(model, attribute, None)
            if module is not None and not isinstance(module, StageMissingLayer):
                self.by_name[name] = _Tower(module, getattr(thinker_config(vllm_config), section))
                module.forward = forward

    def _see(self, x: Tensor, grid_thw: Grids) -> Tensor:
        return self._run(self.by_name["tower"], x, grid_thw)

    def _hear(self, input_features: Tensor, feature_lens: Tensor, aftercnn_lens: Tensor) -> Tensor:
        return self._run(self.by_name["audio encoder"], input_features, unpadded_grids(feature_lens))

    def _run(self, tower: _Tower, values: Tensor, grids: Grids) -> Tensor:
        result = tower(values, grids)
        if self._being_profiled:
            self._being_profiled = False
            self._show_worst_case(tower, values, result)
        return result

    def _show_worst_case(self, profiled: _Tower, values: Tensor, result: Tensor) -> None:
        """vLLM sizes the KV cache by one dummy batch. A later one may be larger, hungrier, or for the other tower."""
        tokens = max(len(result), MultiModalBudget(self._vllm_config, MULTIMODAL_REGISTRY).get_encoder_budget())
        worst = max(
            tower.worst_case_bytes(tokens, (values if tower is profiled else result).itemsize)
            for tower in self.by_name.values()
        )
        result.new_empty(worst - values.nbytes - result.nbytes, dtype=torch.uint8)
