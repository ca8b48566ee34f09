"""What a plan is: passes, and in each pass the patches of each rank."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Grid = Sequence[int]
"""Frames, height and width of one image or video, in patches."""


class Frame(NamedTuple):
    first: int
    """The row of `pixel_values` at which the frame starts."""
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

    def patches(self, rank: int) -> int:
        return self.shards[rank] + sum(frame.patches for frame in self.whole[rank])

    def spans(self, rank: int) -> list[Span]:
        """A rank's patches in the order of its rows: its shard, then its whole frames."""
        start = sum(self.shards[:rank])
        shard = cut(self.shared, start, start + self.shards[rank])
        return shard + [Span(frame, 0, frame.patches) for frame in self.whole[rank]]


Plan = tuple[Pass, ...]


def rank_share(plan: Plan, rank: int) -> tuple[int, int]:
    """A rank's patches of whole frames and of shared ones, over all passes."""
    shared = sum(one.shards[rank] for one in plan)
    return sum(one.patches(rank) for one in plan) - shared, shared


def cut(frames: Iterable[Frame], start: int, stop: int) -> list[Span]:
    """Rows `start` to `stop` of frames laid end to end."""
    spans = []
    for frame in frames:
        if max(start, 0) < min(stop, frame.patches):
            spans.append(Span(frame, max(start, 0), min(stop, frame.patches)))
        start, stop = start - frame.patches, stop - frame.patches
    return spans


def check_grids(grids: Sequence[Grid], merge_size: int) -> None:
    for index, grid in enumerate(grids):
        if len(grid) != 3 or min(grid) < 1:
            raise ValueError(f"grid_thw[{index}] is {list(grid)}, but must be three positive numbers")
        _, height, width = grid
        if height % merge_size or width % merge_size:
            raise ValueError(
                f"grid_thw[{index}] is {list(grid)}, but its height and width must be multiples of {merge_size}"
            )


def frames_of(grids: Sequence[Grid], merge_size: int) -> list[Frame]:
    check_grids(grids, merge_size)
    frames, first = [], 0
    for count, height, width in grids:
        patches = height * width
        for _ in range(count):
            frames.append(Frame(first, patches, height, width))
            first += patches
    return frames
