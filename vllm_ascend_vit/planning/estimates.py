"""Predicted time and traffic of a plan, and of vLLM's two modes, from the same cost model."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_ascend_vit.planning.cost import CostModel
from vllm_ascend_vit.planning.plan import Grid, Plan
from vllm_ascend_vit.planning.shape import AudioShape


class Estimate(NamedTuple):
    seconds: float
    bytes_sent: int
    """By all ranks together."""


def plan_estimate(plan: Plan, cost: CostModel) -> Estimate:
    sent = sum(
        cost.exchange_bytes(sum(one.sent_rows)) + cost.gather_bytes(max(map(one.patches, range(cost.ranks))))
        for one in plan
    )
    return Estimate(sum(one.seconds for one in plan), sent)


def data_mode_estimate(grids: Sequence[Grid], cost: CostModel) -> Estimate | None:
    """vLLM gives each image or video, largest first, to the rank with the fewest patches. None for sound."""
    if isinstance(cost.shape, AudioShape):
        return None
    patches, seconds = [0] * cost.ranks, [0.0] * cost.ranks
    for frames, height, width in sorted(grids, key=lambda grid: grid[0] * grid[1] * grid[2], reverse=True):
        rank = patches.index(min(patches))
        patches[rank] += frames * height * width
        seconds[rank] += frames * cost.frame_seconds(height * width)
    return Estimate(cost.pass_seconds(seconds, [0] * cost.ranks, 0, max(patches)), cost.gather_bytes(max(patches)))


def weights_mode_estimate(grids: Sequence[Grid], cost: CostModel) -> Estimate | None:
    """vLLM splits the blocks and mergers, and all-reduces twice a block and once a merger. None for uneven heads."""
    shape, ranks = cost.shape, cost.ranks
    if shape.heads % ranks:
        return None
    sizes = [frame.patches for frame in shape.frames(grids)]
    patches, pairs = sum(sizes), sum(size**2 for size in sizes)
    mergers = 0 if isinstance(shape, AudioShape) else 1 + len(shape.deepstack)  # the audio one is replicated
    reduced = 2 * shape.depth * patches * shape.width + patches // shape.merge_unit * mergers * shape.out_size
    sent = 2 * (ranks - 1) * reduced * cost.item_size
    collectives = (2 * shape.depth + mergers) * (ranks > 1)
    on_every_rank = cost.norm_seconds + 2 * shape.embed_weights_per_patch / cost.profile.linear_flops
    split = max(patches * (cost.patch_seconds - on_every_rank) + pairs * cost.pair_seconds, cost.weight_seconds)
    repeated = patches * on_every_rank + collectives * cost.profile.collective_seconds
    return Estimate(cost.with_launches((split + sent / cost.link_rate) / ranks + repeated, collectives), sent)
