"""What a plan is: passes, and in each pass the patches of each rank."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

Grid = Sequence[int]
"""The size of one image, video or recording, in the terms of its tower's shape."""


class Frame(NamedTuple):
    first: int
    """How many of the batch's patches come before it."""
    patches: int
    height: int
    width: int


class Span(NamedTuple):
    """Patches `start` to `stop` of a frame."""

    frame: Frame
    start: int
    stop: int


@dataclass(frozen=True)
class Pass:
    """Frames that go through the tower together."""

    shared: tuple[Frame, ...]
    shards: tuple[int, ...]
    """Each rank's count of shared patches. The shared frames are laid end to end and cut in rank order."""
    whole: tuple[tuple[Frame, ...], ...]
    """Each rank's whole frames."""
    seconds: float
    """Predicted by the cost model."""
    padded: bool = False
    """Whether every shard is padded to the largest for the exchange, so that all its messages are equal."""

    @property
    def sent_rows(self) -> tuple[int, ...]:
        """The rows of each rank's messages."""
        return (max(self.shards),) * len(self.shards) if self.padded else self.shards

    def patches(self, rank: int) -> int:
        return self.shards[rank] + sum(frame.patches for frame in self.whole[rank])

    def spans(self, rank: int) -> list[Span]:
        """A rank's patches in the order of its rows: its shard, then its whole frames."""
        start = sum(self.shards[:rank])
        shard = cut(self.shared, start, start + self.shards[rank])
        return shard + [Span(frame, 0, frame.patches) for frame in self.whole[rank]]


Plan = tuple[Pass, ...]


def padding_is_last(shards: Sequence[int]) -> bool:
    """Whether padding each shard to the largest would leave no gap between real rows."""
    largest = max(shards)
    return all(shard == largest or not following for shard, following in pairwise(shards))


def rank_share(plan: Plan, rank: int) -> tuple[int, int]:
    """A rank's patches of whole frames and of shared ones, over all passes."""
    shared = sum(one.shards[rank] for one in plan)
    return sum(one.patches(rank) for one in plan) - shared, shared


def cut(frames: Iterable[Frame], start: int, stop: int) -> list[Span]:
    """Rows `start` to `stop` of frames laid end to end."""
    return cut_spans((Span(frame, 0, frame.patches) for frame in frames), start, stop)


def cut_spans(spans: Iterable[Span], start: int, stop: int) -> list[Span]:
    """Rows `start` to `stop` of spans laid end to end."""
    inside = []
    for frame, first, last in spans:
        if max(start, 0) < min(stop, last - first):
            inside.append(Span(frame, first + max(start, 0), min(first + stop, last)))
        start, stop = start - (last - first), stop - (last - first)
    return inside
