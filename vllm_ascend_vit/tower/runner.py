"""Plan a batch and run its passes."""

import logging
from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_ascend_vit.collectives import all_to_all_3d, rank_and_size
from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.devices.base import TowerSpec
from vllm_ascend_vit.ops.kernels import TowerKernels
from vllm_ascend_vit.planning.cost import CostModel
from vllm_ascend_vit.planning.plan import Grid, Plan, check_grids, rank_share
from vllm_ascend_vit.planning.planner import patch_limit, plan_batch
from vllm_ascend_vit.planning.profile import load_profile
from vllm_ascend_vit.planning.shape import TowerShape
from vllm_ascend_vit.settings import Settings, settings
from vllm_ascend_vit.tower.agreement import require_agreement
from vllm_ascend_vit.tower.forward import Setup, run_pass
from vllm_ascend_vit.tower.memory import peak_bytes
from vllm_ascend_vit.tower.parts import Parts

logger = logging.getLogger(__name__)

Grids = Tensor | Sequence[Grid]


class Runner:
    """Runs a host's tower over a group of ranks. All of them must make the same calls with the same input.

    `host_group` joins the same ranks with gloo. Where it is given, comparing their inputs needs no device sync.
    """

    def __init__(self, shape: TowerShape, group: ProcessGroup | None, host_group: ProcessGroup | None = None) -> None:
        self.shape = shape
        self.settings: Settings = settings()
        self.rank, self.ranks = rank_and_size(group)
        self._group, self._host_group = (group, host_group or group) if self.ranks > 1 else (None, None)
        self._setups: dict[tuple[torch.device, torch.dtype], Setup] = {}

    def setup(self, device: torch.device, dtype: torch.dtype) -> Setup:
        """Choose kernels and open the links, the first time that a device and dtype are seen."""
        if (device, dtype) not in self._setups:
            profile = load_profile(self.settings.profile or device_for(device).profile_name())
            facts = {
                "tower shape": self.shape,
                "dtype": dtype,
                "device profile": profile,
                "kernels": self.settings.kernels,
            }
            require_agreement(facts, self._host_group, device)
            spec = TowerSpec(dtype, self.shape.heads, self.shape.head_size)
            kernels = TowerKernels.choose(spec, device, self._host_group)
            # A collective library allocates its buffers on first use, and vLLM's memory profile must see them.
            all_to_all_3d(torch.zeros(1, self.ranks, 1, dtype=dtype, device=device), True, self._group)
            cost = CostModel(self.shape, profile, self.ranks, dtype.itemsize)
            self._setups[device, dtype] = Setup(cost, kernels, self._group)
        return self._setups[device, dtype]

    def plan(self, setup: Setup, grids: Sequence[Grid]) -> Plan:
        return plan_batch(grids, setup.cost, self.settings.patch_budget, self.settings.plan)

    def peak_bytes(self, setup: Setup, batch_patches: int) -> int:
        """The most that any batch of up to this size needs on a rank, beyond its input and result."""
        return peak_bytes(setup, patch_limit(batch_patches, setup.cost, self.settings.patch_budget, self.settings.plan))

    @torch.no_grad()
    def __call__(self, setup: Setup, parts: Parts, pixels: Tensor, grid_thw: Grids) -> Tensor:
        """[patches / merge unit, all taps' columns], in input order, on every rank."""
        table, budget, mode = parts.position_table, self.settings.patch_budget, self.settings.plan
        given = torch.as_tensor(grid_thw, device="cpu")
        grids = given.tolist()
        facts = {"grid_thw": grids, "pixel_values' shape": list(pixels.shape), "plan": mode, "patch budget": budget}
        require_agreement(facts, self._host_group, table.device)

        if grids and (given.ndim != 2 or given.is_floating_point()):
            raise ValueError(f"grid_thw must be integers of shape [items, 3]; got {given.dtype} {list(given.shape)}")
        check_grids(grids, self.shape.merge_size)
        expected = [sum(map(prod, grids)), self.shape.patch_values]
        if list(pixels.shape) != expected:
            raise ValueError(f"pixel_values has shape {list(pixels.shape)}, but grid_thw describes {expected}")
        plan = self.plan(setup, grids)
        if self.settings.log_plans:
            self._log(plan, len(pixels))

        result = table.new_empty(len(pixels) // self.shape.merge_unit, sum(tap.size for tap in parts.taps))
        with torch.autocast(table.device.type, enabled=False):
            for one in plan:
                run_pass(setup, parts, one, pixels, result)
        return result

    def _log(self, plan: Plan, patches: int) -> None:
        whole, shared = rank_share(plan, self.rank)
        message = "vllm-ascend-vit: rank %d of %d ran %d of %d patches (%d shared, %d whole)"
        logger.info(message, self.rank, self.ranks, whole + shared, patches, shared, whole)
