"""Plan a batch and run its passes."""

import logging
from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_ascend_vit.collectives import all_to_all_3d, rank_and_size
from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.media.compact import PatchBatch
from vllm_ascend_vit.planning.cost import CostModel
from vllm_ascend_vit.planning.plan import Frame, Grid, Plan, rank_share
from vllm_ascend_vit.planning.planner import patch_limit, plan_batch
from vllm_ascend_vit.planning.profile import load_profile
from vllm_ascend_vit.planning.shape import TowerShape
from vllm_ascend_vit.settings import Settings
from vllm_ascend_vit.tower.agreement import checksum, require_agreement
from vllm_ascend_vit.tower.forward import Setup, run_pass
from vllm_ascend_vit.tower.kernels import TowerKernels
from vllm_ascend_vit.tower.memory import peak_bytes
from vllm_ascend_vit.tower.parts import Parts, Values

logger = logging.getLogger(__name__)

Grids = Tensor | Sequence[Grid]

# For each group: the lock that its towers take turns with, and the numbers by which its ranks tell them apart.
_towers_of: WeakKeyDictionary[ProcessGroup, tuple[RLock, Iterator[int]]] = WeakKeyDictionary()


class Runner:
    """Runs a host's tower over a group of ranks. All of them must make the same calls with the same input.

    A server gives `host_group`, which joins the same ranks with gloo. They all get one message and have one thread, so
    they compare only sizes, with no device sync. Other ranks also compare the values, and which tower they are in.
    """

    def __init__(
        self,
        shape: TowerShape,
        settings: Settings,
        group: ProcessGroup | None,
        host_group: ProcessGroup | None = None,
        name: str = "",
    ) -> None:
        self.shape, self.settings = shape, settings
        self.rank, self.ranks = rank_and_size(group)
        self._group, self._host_group = (group, host_group or group) if self.ranks > 1 else (None, None)
        self._setups: dict[tuple[torch.device, torch.dtype], Setup] = {}
        self.compares_values = self.ranks > 1 and host_group is None
        self.turn: AbstractContextManager[Any] = nullcontext()
        """Hold it over `setup` and a call, so that another thread's collectives cannot come between theirs."""
        if self._group and host_group is None:
            self.turn, numbers = _towers_of.setdefault(self._group, (RLock(), count(1)))
            name = name or f"number {next(numbers)}"
        self._name, self._copies = name, count(1)

    def __deepcopy__(self, _: Any) -> "Runner":
        """On the same ranks. One of them may make a copy alone, to save it, so a copy takes no new number."""
        host_group = None if self._host_group is self._group else self._host_group
        return Runner(self.shape, self.settings, self._group, host_group, f"{self._name}, copy {next(self._copies)}")

    def __reduce__(self) -> tuple[Any, ...]:
        """A group does not outlive its processes, so what is saved runs on one rank."""
        return Runner, (self.shape, self.settings, None)

    def agree(self, facts: dict[str, Any], device: torch.device, vote: bool = False) -> bool:
        """`require_agreement`, for this tower."""
        with self.turn:
            return require_agreement({"the tower called": self._name} | facts, self._host_group, device, vote)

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
            self.agree(facts, device)
            kernels = TowerKernels.choose(self.shape, dtype, device, self._host_group)
            # A collective library allocates its buffers on first use, and vLLM's memory profile must see them.
            all_to_all_3d(torch.zeros(1, self.ranks, 1, dtype=dtype, device=device), True, self._group)
            cost = CostModel(self.shape, profile, self.ranks, dtype.itemsize)
            self._setups[device, dtype] = Setup(device, dtype, cost, kernels, self._group)
        return self._setups[device, dtype]

    def plan(self, setup: Setup, grids: Sequence[Grid], skipped: Container[Frame] = ()) -> Plan:
        return plan_batch(grids, setup.cost, self.settings.patch_budget, self.settings.plan, skipped)

    def peak_bytes(self, setup: Setup, batch_patches: int) -> int:
        """The most that any batch of up to this size needs on a rank, beyond its input and result."""
        return peak_bytes(setup, patch_limit(batch_patches, setup.cost, self.settings.patch_budget, self.settings.plan))

    @torch.no_grad()
    def __call__(
        self, setup: Setup, parts: Parts, values: Values, given_grids: Grids, dtype: torch.dtype | None = None
    ) -> Tensor:
        """[patches / merge unit, all taps' columns], in input order, on every rank. By default in the setup's dtype."""
        shape, budget, mode = self.shape, self.settings.patch_budget, self.settings.plan
        try:
            given = torch.as_tensor(given_grids, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            if isinstance(given_grids, Tensor):  # the device has failed
                raise
            self.agree({shape.grids_name: given_grids}, setup.device)  # or the other ranks would wait
            raise ValueError(f"{shape.grids_name} must be {shape.grids_form}; got {given_grids!r:.200}") from None
        grids, size = given.tolist(), list(values.shape)
        facts: dict[str, Any] = {shape.grids_name: grids, f"{shape.input_name}' shape": size}
        facts |= {"plan": mode, "patch budget": budget}
        facts |= {"the number of blocks": len(parts.blocks), "the blocks that are read": [t.block for t in parts.taps]}
        if isinstance(values, PatchBatch):
            facts["the frames that repeat"] = values.repeats
        elif self.compares_values:
            facts[f"the checksum of {shape.input_name}"] = checksum(values)
        self.agree(facts, setup.device)

        _require_taps_to_fit(parts)
        if grids and (given.ndim != 2 or given.is_floating_point()):
            raise ValueError(f"{shape.grids_name} must be {shape.grids_form}; got {given.dtype} {list(given.shape)}")
        shape.check(grids)
        if size != (expected := shape.input_size(grids)):
            raise ValueError(f"{shape.input_name} has shape {size}, but {shape.grids_name} describes {expected}")
        repeats = _repeated_frames(values, shape, grids)
        plan, patches = self.plan(setup, grids, repeats), sum(map(shape.patches, grids))
        if self.settings.log_plans:
            self._log(plan, patches)

        columns = sum(tap.size for tap in parts.taps)
        result = torch.empty(patches // shape.merge_unit, columns, device=setup.device, dtype=dtype or setup.dtype)
        with torch.autocast(setup.device.type, enabled=False):
            for one in plan:
                run_pass(setup, parts, one, values, grids, result)
        for repeat, original in repeats.items():
            _tokens_of(repeat, shape, result).copy_(_tokens_of(original, shape, result))
        return result

    def _log(self, plan: Plan, patches: int) -> None:
        whole, shared = rank_share(plan, self.rank)
        message = "vllm-ascend-vit: rank %d of %d ran %d of %d patches (%d shared, %d whole)"
        logger.info(message, self.rank, self.ranks, whole + shared, patches, shared, whole)


def _repeated_frames(values: Values, shape: TowerShape, grids: Sequence[Grid]) -> dict[Frame, Frame]:
    """A frame's tokens depend on nothing but its own pixels."""
    if not isinstance(values, PatchBatch):
        return {}
    frames = shape.frames(grids)
    return {frames[repeat]: frames[original] for repeat, original in values.repeats.items()}


def _tokens_of(frame: Frame, shape: TowerShape, result: Tensor) -> Tensor:
    return result.narrow(0, frame.first // shape.merge_unit, frame.patches // shape.merge_unit)


def _require_taps_to_fit(parts: Parts) -> None:
    """A tap past the last block would leave its columns unwritten, and a block past the last tap would be ignored."""
    read = sorted(tap.block for tap in parts.taps)
    if read[0] < 0 or read[-1] != len(parts.blocks) - 1:
        raise ValueError(f"the tower has {len(parts.blocks)} blocks, but its configuration reads blocks {read}")
