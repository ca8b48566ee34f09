"""Window attention. A frame's patches run window by window, and shards end where windows do, so none is exchanged."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, pairwise

from vllm_ascend_vit.planning.plan import Frame, Pass, Span


@lru_cache(maxsize=1024)
def _edges(height: int, width: int, side: int) -> tuple[int, ...]:
    """The patches of a frame at which windows start and end. Those at its right and bottom may be smaller."""
    heights, widths = ([min(side, length - start) for start in range(0, length, side)] for length in (height, width))
    return tuple(accumulate((rows * columns for rows in heights for columns in widths), initial=0))


def snap(shards: Sequence[int], shared: Iterable[Frame], side: int) -> list[int]:
    """Move each cut between shards to the nearest edge of a window."""
    frames, frame, start, cuts = iter(shared), Frame(0, 0, 0, 0), 0, [0]
    for cut in accumulate(shards):
        while cut > start + frame.patches:
            start, frame = start + frame.patches, next(frames)
        edges = _edges(frame.height, frame.width, side)
        index = bisect_left(edges, cut - start)
        below, above = start + edges[max(index - 1, 0)], start + edges[index]
        cuts.append(below if cut - below < above - cut else above)
    return [stop - start for start, stop in pairwise(cuts)]


def as_windows(plan: Pass, rank: int, side: int) -> Pass:
    """The pass as a window block sees it on one rank: each of its windows is a whole frame."""
    mine = tuple(window for span in plan.spans(rank) for window in _windows(span, side))
    whole = tuple(mine if peer == rank else () for peer in range(len(plan.shards)))
    return replace(plan, shared=(), shards=(0,) * len(plan.shards), whole=whole, padded=False)


def _windows(span: Span, side: int) -> list[Frame]:
    edges = _edges(span.frame.height, span.frame.width, side)
    inside = edges[edges.index(span.start) : edges.index(span.stop) + 1]
    return [Frame(span.frame.first + start, stop - start, 1, stop - start) for start, stop in pairwise(inside)]
