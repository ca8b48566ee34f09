"""Our forward pass on the modules of vLLM's towers."""

from collections.abc import Callable
from functools import cached_property
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group

from vllm_ascend_vit.hosts.vllm import probes
from vllm_ascend_vit.hosts.vllm.preprocessing.arrival import carried_by
from vllm_ascend_vit.hosts.vllm.report import AUDIO_ENCODER, TOWER
from vllm_ascend_vit.models import describe, shape_from_config
from vllm_ascend_vit.models.family import AUDIO, VISION
from vllm_ascend_vit.planning.cost import CostModel
from vllm_ascend_vit.settings import Mode, settings
from vllm_ascend_vit.tower.forward import Setup
from vllm_ascend_vit.tower.layers import Layers
from vllm_ascend_vit.tower.runner import Runner
from vllm_ascend_vit.tower.spectrogram import unpadded_grids

_ATTRIBUTES = {TOWER: VISION, AUDIO_ENCODER: AUDIO}
# The arguments of vLLM's forward pass that ours can stand for: the input, its sizes, and what follows from those.
_ARGUMENTS = {TOWER: ("x", "grid_thw"), AUDIO_ENCODER: ("input_features", "feature_lens", "aftercnn_lens")}


def towers_of(model: Any, vllm_config: VllmConfig) -> dict[str, Any]:
    """Those that we know, and that this process has built."""
    known = probes.tower_configs(vllm_config)
    built = {name: getattr(model, attribute, None) for name, attribute in _ATTRIBUTES.items() if attribute in known}
    return {
        name: one for name, one in built.items() if one is not None and not isinstance(one, probes.StageMissingLayer)
    }


class Tower:
    def __init__(self, name: str, module: Any, vllm_config: VllmConfig) -> None:
        group = get_tp_group()
        self.name, self.module = name, module
        shape = shape_from_config(probes.tower_configs(vllm_config)[_ATTRIBUTES[name]])
        self.runner = Runner(shape, settings(), group.device_group, group.cpu_group)
        self._stock_forward = module.forward
        self._signature = signature(module.forward)

    @cached_property
    def setup(self) -> Setup:
        """The first use runs the self-check, on all ranks together."""
        return self.runner.setup(self.module.device, self.module.dtype)

    def install(self, worst_case: "WorstCase") -> None:
        def forward(*arguments: Any, **options: Any) -> Tensor:
            values, grids = self._inputs(arguments, options)
            result = self._run(self.runner, values, grids)
            worst_case.show_once(self, values, result)
            return result

        worst_case.towers.append(self)
        self.module.forward = forward

    def remove(self) -> None:
        self.module.forward = self._stock_forward

    def forward_passes(self) -> tuple[Callable[..., Tensor], Callable[..., Tensor], Callable[..., Tensor]]:
        """For comparing: vLLM's, ours on this rank alone with whole frames, and ours with every frame shared."""
        group, shape = get_tp_group(), self.runner.shape

        def planned(plan: Mode, *groups: Any) -> Callable[..., Tensor]:
            runner = Runner(shape, settings().model_copy(update={"plan": plan, "log_plans": False}), *groups)
            return lambda *arguments, **options: self._run(runner, *self._inputs(arguments, options))

        return self._stock_forward, planned("whole", None), planned("shared", group.device_group, group.cpu_group)

    def _inputs(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Tensor, Any]:
        """By the names in vLLM's own signature, whatever their order."""
        given, known = self._signature.bind(*arguments, **options).arguments, _ARGUMENTS[self.name]
        if unknown := [name for name, value in given.items() if name not in known and value is not None]:
            raise TypeError(f"vLLM passes its {self.name} `{unknown[0]}`, which ours does not take")
        values, sizes = given[known[0]], given[known[1]]
        return values, sizes if self.name == TOWER else unpadded_grids(sizes)

    def _run(self, runner: Runner, values: Tensor, grids: Any) -> Tensor:
        setup, cost = self.setup, self.setup.cost
        if runner.ranks > 1:
            # vllm-ascend can destroy the device's group to sleep or to recover from a fault, and make a new one.
            setup = setup._replace(group=get_tp_group().device_group)
        elif cost.ranks > 1:
            setup = setup._replace(group=None, cost=CostModel(cost.shape, cost.profile, 1, cost.item_size))
        return runner(setup, describe(self.module, Layers(setup)), carried_by(values), grids)

    def worst_case_bytes(self, tokens: int, input_item_size: int) -> int:
        """For a batch of this many tokens, with its input and result."""
        shape = self.runner.shape
        patches = tokens * shape.merge_unit
        result = tokens * shape.embedding_size * self.setup.dtype.itemsize
        return self.runner.peak_bytes(self.setup, patches) + patches * shape.patch_values * input_item_size + result


class WorstCase:
    """vLLM sizes the KV cache by one dummy batch. A later one may be larger, hungrier, or for the other tower."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        self.towers: list[Tower] = []
        self._budget: int | None = None
        if not vllm_config.model_config.multimodal_config.skip_mm_profiling:
            self._budget = probes.MultiModalBudget(vllm_config, probes.MULTIMODAL_REGISTRY).get_encoder_budget()

    def show_once(self, profiled: Tower, values: Tensor, result: Tensor) -> None:
        """Add to the first batch the most that any later one can need."""
        if self._budget is None:
            return
        tokens, self._budget = max(len(result), self._budget), None
        worst = max(
            tower.worst_case_bytes(tokens, (values if tower is profiled else result).itemsize) for tower in self.towers
        )
        result.new_empty(worst - values.nbytes - result.nbytes, dtype=torch.uint8)
