"""One pass through the tower on one rank: embed, blocks, merge, gather."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_ascend_vit.collectives import gather_and_unpad, rank_and_size
from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.planning.cost import CostModel
from vllm_ascend_vit.planning.plan import Grid, Pass
from vllm_ascend_vit.planning.windows import as_windows
from vllm_ascend_vit.tower.attention import PassAttention
from vllm_ascend_vit.tower.kernels import TowerKernels
from vllm_ascend_vit.tower.parts import Parts, Values
from vllm_ascend_vit.tower.rows import token_rows
from vllm_ascend_vit.tower.tiles import Tile, make_tiles


class Setup(NamedTuple):
    """What is settled once for a device and dtype."""

    device: torch.device
    dtype: torch.dtype
    cost: CostModel
    kernels: TowerKernels
    group: ProcessGroup | None


def run_pass(setup: Setup, parts: Parts, plan: Pass, values: Values, grids: Sequence[Grid], result: Tensor) -> None:
    """Fill the rows of `result` that belong to the pass's frames, on every rank."""
    shape, (me, ranks) = setup.cost.shape, rank_and_size(setup.group)
    most_tokens = max(map(plan.patches, range(ranks))) // shape.merge_unit
    shard = result.new_empty(most_tokens, result.shape[1], dtype=setup.dtype)
    embed, most_rows = partial(parts.embed, values, grids), device_for(setup.device).row_tile
    _run_blocks(setup, parts, plan, make_tiles(embed, plan.spans(me), shape.merge_unit, most_rows), shard)

    gathered = gather_and_unpad(shard, ranks * most_tokens, setup.group)
    for rank, tokens in enumerate(gathered.split(most_tokens)):
        if spans := plan.spans(rank):
            rows = token_rows(spans, shape, result.device)
            result.index_copy_(0, rows, tokens[: len(rows)].to(result.dtype))


def _run_blocks(setup: Setup, parts: Parts, plan: Pass, tiles: list[Tile], shard: Tensor) -> None:
    shape, (rank, _) = setup.cost.shape, rank_and_size(setup.group)
    columns = shard.split([tap.size for tap in parts.taps], dim=1)
    attention_for = partial(PassAttention, shape, setup.group, setup.kernels, setup.cost.profile.overlap, shard)
    in_frames = attention_for(plan)
    in_windows = attention_for(as_windows(plan, rank, shape.window_side)) if shape.window_blocks else in_frames

    for index, block in enumerate(parts.blocks):
        attention = in_windows if index in shape.window_blocks else in_frames
        for tile in tiles:  # each [rows, width]
            attention.put(tile.rows, block.qkv(tile.normed(block.norm1)), tile.cos_sin)
        attended = attention.run()
        for tile in tiles:
            tile.add(block.proj(attended[tile.rows]))
            tile.add(block.mlp(tile.normed(block.norm2)))
            if block.saturates:
                tile.saturate()
            for tap, out in zip(parts.taps, columns, strict=True):
                if tap.block == index:
                    out[tile.tokens] = tap.read(tile.patches())  # [rows / merge unit, tap.size]
