"""Cut a batch into passes, and choose in each which frames are whole and which shared."""

from collections.abc import Container, Iterator, Sequence
from heapq import heapreplace
from itertools import accumulate
from math import inf
from operator import add, attrgetter
from typing import NamedTuple

from vllm_ascend_vit.planning.cost import CostModel
from vllm_ascend_vit.planning.plan import Frame, Grid, Pass, Plan
from vllm_ascend_vit.planning.windows import snap
from vllm_ascend_vit.settings import Mode


class _Choice(NamedTuple):
    seconds: float
    most_patches: int
    most_whole_seconds: float
    shared_pairs: int
    owners: list[int]
    """Each frame's rank, or _SHARED."""
    shards: list[int]


_SHARED = -1
_MIXED_TRIES = 2


def plan_batch(
    grids: Sequence[Grid], cost: CostModel, patch_budget: int, mode: Mode = "auto", skipped: Container[Frame] = ()
) -> Plan:
    cost.shape.check(grids)
    frames = [frame for frame in cost.shape.frames(grids) if frame not in skipped]
    frames.sort(key=attrgetter("patches"), reverse=True)  # frames of like size share a pass, where they balance best
    passes = []
    for batch in _batches(frames, cost.ranks, patch_budget):
        choice = _choose(batch, cost, patch_budget, mode)
        owned: list[list[Frame]] = [[] for _ in range(cost.ranks + 1)]
        for frame, owner in zip(batch, choice.owners, strict=True):
            owned[owner].append(frame)
        shared, shards = tuple(owned.pop(_SHARED)), tuple(choice.shards)
        passes.append(Pass(shared, shards, tuple(map(tuple, owned)), choice.seconds, cost.pads(shards)))
    return tuple(passes)


def patch_limit(patches: int, cost: CostModel, patch_budget: int, mode: Mode) -> int:
    """The most that any rank holds at once, in any plan for at most this many patches."""
    if mode == "whole":
        return patches
    unit = cost.shape.merge_unit
    even_share = -(-patches // (unit * cost.ranks)) * unit + cost.shape.window_side**2
    return min(patches, max(2 * patch_budget, even_share))


def _batches(frames: list[Frame], ranks: int, patch_budget: int) -> Iterator[list[Frame]]:
    """Take frames one a rank at a time, so that equal frames stay whole, while the mean share is within budget."""
    start = patches = 0
    for stop in range(0, len(frames), ranks):
        more = sum([frame.patches for frame in frames[stop : stop + ranks]])
        if patches and patches + more > ranks * patch_budget:
            yield frames[start:stop]
            start, patches = stop, 0
        patches += more
    if patches:
        yield frames[start:]


def _choose(frames: list[Frame], cost: CostModel, patch_budget: int, mode: Mode) -> _Choice:
    """The fastest way to run these frames, which come largest first. A tie goes to whole."""
    sizes = [frame.patches for frame in frames]
    seconds = list(map(cost.frame_seconds, sizes))
    if mode == "whole" or cost.ranks == 1:
        return _fill(frames, seconds, cost, room=inf)
    all_shared = _fill(frames, seconds, cost, room=0)
    if mode == "shared":
        return all_shared
    choices = [_fill(frames, seconds, cost, room=inf)]

    # Between the extremes, frames stay whole up to an even share of the time. The attention of those that don't fit
    # lands on every rank; where that leaves too little room, try again with less.
    room = even_share = sum(seconds) / cost.ranks
    while len(choices) <= _MIXED_TRIES and seconds[-1] <= room:
        mixed = _fill(frames, seconds, cost, room)
        choices.append(mixed)
        room = even_share - mixed.shared_pairs * cost.pair_seconds / cost.ranks
        if mixed.most_whole_seconds <= room:
            break

    limit = patch_limit(sum(sizes), cost, patch_budget, mode)
    return min((c for c in (*choices, all_shared) if c.most_patches <= limit), key=attrgetter("seconds"))


def _fill(frames: list[Frame], seconds: list[float], cost: CostModel, room: float) -> _Choice:
    """Give each frame to the least busy rank if that keeps it within `room` seconds, and share the others."""
    room *= 1 + 1e-9  # frames that fill it exactly must fit, whatever the rounding
    least_busy = [(0.0, rank) for rank in range(cost.ranks)]
    loads, patches = [0.0] * cost.ranks, [0] * cost.ranks
    owners, shared_patches, shared_pairs = [], 0, 0
    for (_, size, _, _), frame_seconds in zip(frames, seconds, strict=True):
        load, owner = least_busy[0]
        load += frame_seconds
        if load <= room:
            heapreplace(least_busy, (load, owner))
            loads[owner] = load
            patches[owner] += size
            owners.append(owner)
        else:
            shared_patches += size
            shared_pairs += size * size
            owners.append(_SHARED)
    shards = _level(loads, shared_patches, cost)
    if cost.shape.window_blocks:
        shared = (frame for frame, owner in zip(frames, owners, strict=True) if owner == _SHARED)
        shards = snap(shards, shared, cost.shape.window_side)
    most_patches = max(map(add, patches, shards))
    total = cost.pass_seconds(loads, shards, shared_pairs, most_patches)
    return _Choice(total, most_patches, max(loads), shared_pairs, owners, shards)


def _level(loads: list[float], patches: int, cost: CostModel) -> list[int]:
    """Cut the shared patches into shards that even out the ranks' loads."""
    ranks, unit = cost.ranks, cost.shape.merge_unit
    tokens = patches // unit
    if not tokens or not any(loads):
        if cost.may_pad:  # the largest shard is no larger this way, and all padding comes last, where it is free
            most = -(-tokens // ranks)
            return [min(most, max(tokens - rank * most, 0)) * unit for rank in range(ranks)]
        each, spare = divmod(tokens, ranks)
        return [(each + 1) * unit] * spare + [each * unit] * (ranks - spare)

    # An empty shard costs the exchange an extra copy, so every rank gets a token first.
    base = int(tokens >= ranks)
    tokens -= base * ranks
    token_seconds = unit * cost.patch_seconds
    order = sorted(range(ranks), key=loads.__getitem__)
    heights = [loads[rank] / token_seconds for rank in order]
    level = min((tokens + total) / count for count, total in enumerate(accumulate(heights), 1))
    shards, wanted, given = [base * unit] * ranks, 0.0, 0
    for rank, height in zip(order, heights, strict=True):
        if height >= level:
            break
        # Rounding the running total, not each share, keeps the sum exact.
        wanted += level - height
        shards[rank] += (round(wanted) - given) * unit
        given = round(wanted)
    return shards
