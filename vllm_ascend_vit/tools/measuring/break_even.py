"""From how many tokens a step sequence parallelism pays, on these ranks.

It changes only what lies between two of the language model's matmuls, so that is what is timed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from statistics import mean

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_vit.collectives import all_gather, pad_and_shard, reduce_scatter
from vllm_ascend_vit.tools.measuring.clock import timed
from vllm_ascend_vit.tools.measuring.harness import Timing, take_turns
from vllm_ascend_vit.tools.ranks import Rank

TOKEN_COUNTS = tuple(2**power for power in range(4, 14))
# Launches are queued back to back until they cover this many tokens, as a model's layers would queue them.
_TOKENS_A_ROUND = 2048
_MOST_REPEATS = 16
_EPS = 1e-6
# Collectives are so noisy that medians alone would often advise a count at which the two ways are level.
_ROUNDS_TO_WIN = 0.8


@dataclass(frozen=True)
class Comparison:
    """Seconds for one sum over the ranks, residual add and RMSNorm. A layer has two."""

    tokens: int
    stock: Timing
    sharded: Timing

    @property
    def sharding_wins(self) -> bool:
        rounds = zip(self.sharded.samples, self.stock.samples, strict=True)
        return mean(sharded < stock for sharded, stock in rounds) >= _ROUNDS_TO_WIN


@dataclass(frozen=True)
class BreakEven:
    comparisons: tuple[Comparison, ...]
    """From the fewest tokens to the most."""

    @property
    def tokens(self) -> int | None:
        """The count from which sharding won at every count measured, or None."""
        wins = list(takewhile(lambda row: row.sharding_wins, reversed(self.comparisons)))
        return wins[-1].tokens if wins else None


def stock_step(rank: Rank, partial_sum: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    dist.all_reduce(partial_sum, group=rank.group)
    return _add_and_norm(partial_sum, residual, weight)


def sharded_step(rank: Rank, partial_sum: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    """`residual` is this rank's shard."""
    rows = _add_and_norm(reduce_scatter(partial_sum, rank.group), residual, weight)
    return all_gather(rows, len(partial_sum), rank.group)


def _add_and_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(residual.add_(x), weight.shape, weight, _EPS)


@torch.inference_mode()
def find_break_even(
    rank: Rank, hidden_size: int, dtype: torch.dtype, rounds: int = 5, token_counts: Sequence[int] = TOKEN_COUNTS
) -> BreakEven:
    """Run it on all ranks. Each returns the same result."""
    if rank.count < 2:
        raise ValueError("sequence parallelism needs at least 2 ranks")
    weight = torch.ones(hidden_size, dtype=dtype, device=rank.device)
    return BreakEven(tuple(_compare(rank, tokens, weight, rounds) for tokens in sorted(token_counts)))


def _compare(rank: Rank, tokens: int, weight: Tensor, rounds: int) -> Comparison:
    # Zeros stay finite however often they are summed in place.
    partial_sum, residual = weight.new_zeros(2, tokens, len(weight))
    repeats = min(max(_TOKENS_A_ROUND // tokens, 1), _MOST_REPEATS)

    def seconds(step: Callable[..., Tensor], residual: Tensor) -> float:
        def one_round() -> None:
            for _ in range(repeats):
                step(rank, partial_sum, residual, weight)

        return timed(rank, one_round)[0] / repeats

    ways = {
        "stock": partial(seconds, stock_step, residual),
        "sharded": partial(seconds, sharded_step, pad_and_shard(residual, rank.group)),
    }
    take_turns(ways, rounds=1)  # a warm-up
    return Comparison(tokens, **take_turns(ways, rounds))
