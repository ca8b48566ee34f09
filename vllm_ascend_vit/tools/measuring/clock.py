"""Time work that all ranks do together."""

from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import TypeVar

import torch
import torch.distributed as dist

from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.tools.ranks import Rank

T = TypeVar("T")


def timed(rank: Rank, call: Callable[[], T]) -> tuple[float, T]:
    """Seconds from a common start until the slowest rank's device is idle, and this rank's result."""
    synchronize = device_for(rank.device).synchronize
    synchronize()
    dist.barrier(rank.group)
    start = perf_counter()
    result = call()
    synchronize()
    seconds = torch.tensor(perf_counter() - start, device=rank.device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX, rank.group)
    return seconds.item(), result


def median_seconds(rank: Rank, call: Callable[[], object], rounds: int = 5, repeats: int = 1) -> float:
    """For one call, after a warm-up. A round queues `repeats` of them back to back."""

    def one_round() -> None:
        for _ in range(repeats):
            call()

    call()
    return median(timed(rank, one_round)[0] for _ in range(rounds)) / repeats
