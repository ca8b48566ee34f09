"""One pass through the tower on one rank: embed, blocks, merge, gather."""

from typing import NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_ascend_vit.collectives import gather_and_unpad, rank_and_size
from vllm_ascend_vit.ops.kernels import TowerKernels
from vllm_ascend_vit.planning.cost import CostModel
from vllm_ascend_vit.planning.plan import Pass
from vllm_ascend_vit.tower.attention import PassAttention
from vllm_ascend_vit.tower.parts import Parts
from vllm_ascend_vit.tower.tiles import batch_rows, embed


class Setup(NamedTuple):
    """What is settled once for a device and dtype."""

    cost: CostModel
    kernels: TowerKernels
    group: ProcessGroup | None


def run_pass(setup: Setup, parts: Parts, plan: Pass, pixels: Tensor, result: Tensor) -> None:
    """Fill the rows of `result` that belong to the pass's frames, on every rank."""
    shape, (_, ranks) = setup.cost.shape, rank_and_size(setup.group)
    most_tokens = max(map(plan.patches, range(ranks))) // shape.merge_unit
    shard = result.new_empty(most_tokens, result.shape[1])
    _encode(setup, parts, plan, pixels, shard)

    gathered = gather_and_unpad(shard, ranks * most_tokens, setup.group)
    for rank, tokens in enumerate(gathered.split(most_tokens)):
        if spans := plan.spans(rank):
            rows = batch_rows(spans, result.device, shape.merge_unit)
            result.index_copy_(0, rows, tokens[: len(rows)])


def _encode(setup: Setup, parts: Parts, plan: Pass, pixels: Tensor, shard: Tensor) -> None:
    shape, (rank, _) = setup.cost.shape, rank_and_size(setup.group)
    add_layer_norm = setup.kernels.add_layer_norm.run
    columns = shard.split([tap.size for tap in parts.taps], dim=1)

    tiles = embed(parts, shape, pixels, plan.spans(rank))  # each [rows, width]
    attention = PassAttention(plan, shape, setup.group, setup.kernels, setup.cost.profile.overlap, like=shard)
    for index, block in enumerate(parts.blocks):
        for tile in tiles:
            attention.put(tile.rows, block.qkv(tile.normed(block.norm1, add_layer_norm)), tile.cos_sin)
        attended = attention.run()
        for tile in tiles:
            tile.add(block.proj(attended[tile.rows]))
            tile.add(block.mlp(tile.normed(block.norm2, add_layer_norm)))
            for tap, out in zip(parts.taps, columns, strict=True):
                if tap.block == index:
                    out[tile.tokens] = tap.read(tile.patches())  # [rows / merge unit, tap.size]
