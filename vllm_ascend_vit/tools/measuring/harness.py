"""Time contenders side by side: they take turns, so that drift in the machine's speed falls on all alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.hosts.transformers.random_tower import random_tower
from vllm_ascend_vit.planning.plan import Grid
from vllm_ascend_vit.planning.shape import AudioShape, TowerShape
from vllm_ascend_vit.tools.measuring.clock import timed
from vllm_ascend_vit.tools.measuring.contenders import Contender
from vllm_ascend_vit.tools.ranks import Rank, RankPool

# Two right towers differ by the rounding of each. A wrong one differs by tens of percent.
AGREEMENT = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


@dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]
    """Seconds, one a round."""

    @property
    def median(self) -> float:
        return median(self.samples)

    @property
    def spread(self) -> float:
        """Slowest less fastest, over the median."""
        return (max(self.samples) - min(self.samples)) / self.median


def take_turns(calls: Mapping[Any, Callable[[], float]], rounds: int) -> dict[Any, Timing]:
    """Each call returns its own seconds. Every round starts with another of them."""
    names = list(calls)
    samples: dict[Any, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(calls[name]())
    return {name: Timing(tuple(seconds)) for name, seconds in samples.items()}


@dataclass(frozen=True)
class Result:
    name: str
    ranks: int
    timing: Timing
    peak_bytes: int
    """On the hungriest rank, beyond the weights and the input."""
    difference: float
    """The relative norm of the difference from the first contender's output."""
    agrees: bool


class Race:
    """Contenders that are built and waiting, each in processes of its own."""

    def __init__(self, pools: Mapping[Contender, RankPool], shape: TowerShape, dtype: torch.dtype) -> None:
        self._pools, self._shape, self._dtype = pools, shape, dtype

    def run(self, grids: Sequence[Grid], rounds: int, report: Callable[[str], object] = str) -> list[Result]:
        """`report` is told who runs next. Each contender has a first, untimed turn at this batch."""
        outputs, peaks = {}, {}
        for contender, pool in self._pools.items():
            report(contender.name)
            (outputs[contender], *_), rank_peaks = zip(
                *pool.run(_first_turn, grids, self._shape, self._dtype), strict=True
            )
            peaks[contender] = max(rank_peaks)

        def turn(contender: Contender) -> float:
            report(contender.name)
            return self._pools[contender].run(_timed_turn)[0]

        results, ours = [], next(iter(outputs.values())).float()
        for contender, timing in take_turns({one: partial(turn, one) for one in self._pools}, rounds).items():
            difference = ((outputs[contender].float() - ours).norm() / ours.norm()).item()
            agrees = difference <= AGREEMENT[self._dtype]
            results.append(Result(contender.name, contender.ranks, timing, peaks[contender], difference, agrees))
        return results


@contextmanager
def race(contenders: Sequence[Contender], shape: TowerShape, dtype: torch.dtype, device: str | None) -> Iterator[Race]:
    with ExitStack() as stack:
        pools = {}
        # One at a time: a self-check times kernels, and must have the machine to itself.
        for contender in contenders:
            pools[contender] = stack.enter_context(RankPool(contender.ranks, device))
            pools[contender].run(_build, contender, shape, dtype)
        yield Race(pools, shape, dtype)


# What a rank keeps between turns.
_kept: dict[str, Any] = {}


def _build(rank: Rank, contender: Contender, shape: TowerShape, dtype: torch.dtype) -> None:
    _kept["encode"] = contender.build(rank, random_tower(shape, dtype, rank.device))
    _first_turn(rank, [(200, 200) if isinstance(shape, AudioShape) else (1, 8, 8)], shape, dtype)


@torch.no_grad()
def _first_turn(rank: Rank, grids: Sequence[Grid], shape: TowerShape, dtype: torch.dtype) -> tuple[Tensor | None, int]:
    values = torch.rand(shape.input_size(grids), generator=torch.Generator().manual_seed(0))
    _kept["turn"] = partial(_kept["encode"], values.mul_(2).sub_(1).to(rank.device, dtype), grids)
    del values
    peak_bytes = device_for(rank.device).watch_memory()
    output = _kept["turn"]()
    peak = peak_bytes()
    return output.cpu() if rank.index == 0 else None, peak


@torch.no_grad()
def _timed_turn(rank: Rank) -> float:
    return timed(rank, _kept["turn"])[0]
