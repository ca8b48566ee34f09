"""The language model's mrope, with the table lookup and the Q and K norms inside."""

from collections.abc import Sequence
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend_vit.devices.triton.launcher import Launcher, aligned, block
from vllm_ascend_vit.devices.triton.tiles import kernel, load_fp32, store_rotated, wide


@triton.jit
def _norm_scales(
    weight: tl.tensor, offset: tl.tensor, half: tl.tensor, rest: tl.tensor, HALF: tl.constexpr, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A norm's weight, cut like a head: the rotated halves and the rest. Unused without a weight."""
    low, high, tail = offset, offset, offset
    if weight is not None:
        low = load_fp32(weight + half, half < HALF) + offset
        high = load_fp32(weight + HALF + half, half < HALF) + offset
        if SIZE > 2 * HALF:
            tail = load_fp32(weight + 2 * HALF + rest, rest < SIZE - 2 * HALF) + offset
    return low, high, tail


@triton.jit
def _table_row(table: tl.tensor, position: tl.tensor, length: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """The position is clamped: a device can't raise, and must not read outside the table."""
    return table + tl.minimum(tl.maximum(tl.load(position).to(tl.int64), 0), length - 1) * stride


@triton.jit
def _pick(
    time: tl.tensor, height: tl.tensor, width: tl.tensor, columns: tl.tensor, mask: tl.tensor, axes: tl.tensor
) -> tl.tensor:
    """Each frequency from its axis' row. Ascend reads three dense rows far better than it gathers one."""
    spatial = tl.where(axes == 1, load_fp32(height + columns, mask), load_fp32(width + columns, mask))
    return tl.where(axes == 0, load_fp32(time + columns, mask), spatial)


@triton.jit
def _transform_heads(
    source: tl.tensor,
    target: tl.tensor,
    source_head: tl.tensor,
    target_head: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    low_scale: tl.tensor,
    high_scale: tl.tensor,
    tail_scale: tl.tensor,
    eps: tl.tensor,
    half: tl.tensor,
    rest: tl.tensor,
    NORMED: tl.constexpr,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    HALF: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Normalise and rotate one token's heads, TILE at a time."""
    for first in range(0, HEADS, TILE):
        heads = first + tl.arange(0, TILE)[:, None]
        reads, writes = source + heads * source_head, target + heads * target_head
        in_half = (heads < HEADS) & (half < HALF)
        low, high = load_fp32(reads + half, in_half), load_fp32(reads + HALF + half, in_half)
        if SIZE > 2 * HALF:
            in_rest = (heads < HEADS) & (rest < SIZE - 2 * HALF)
            tail = load_fp32(reads + 2 * HALF + rest, in_rest)
        if NORMED:
            squares = tl.sum(low * low + high * high, axis=1)
            if SIZE > 2 * HALF:
                squares += tl.sum(tail * tail, axis=1)
            inverse = (1.0 / tl.sqrt(squares / SIZE + eps))[:, None]
            low, high = low * inverse * low_scale, high * inverse * high_scale
            if SIZE > 2 * HALF:
                tail = tail * inverse * tail_scale
        store_rotated(writes + half, in_half, low, high, cos, sin, HALF)
        if SIZE > 2 * HALF:
            tl.store(writes + 2 * HALF + rest, tail.to(target.dtype.element_ty), mask=in_rest)


@partial(kernel, any_address=["positions"])  # a slice of the host's buffer, read one value at a time
def mrope_kernel(
    positions: tl.tensor,
    table: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    query_out: tl.tensor,
    key_out: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    weight_offset: tl.float32,
    eps: tl.float32,
    tokens: tl.int64,
    table_length: tl.int64,
    positions_axis: tl.int64,
    positions_token: tl.int64,
    table_row: tl.int64,
    query_row: tl.int64,
    query_head: tl.int64,
    key_row: tl.int64,
    key_head: tl.int64,
    query_out_row: tl.int64,
    query_out_head: tl.int64,
    key_out_row: tl.int64,
    key_out_head: tl.int64,
    ALIGN: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    HEIGHT_SECTION: tl.constexpr,
    WIDTH_SECTION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    REST_BLOCK: tl.constexpr,
) -> None:
    """A task is one token."""
    half, rest = tl.arange(0, HALF_BLOCK)[None, :], tl.arange(0, REST_BLOCK)[None, :]
    if INTERLEAVED:
        is_height = (half % 3 == 1) & (half < 3 * HEIGHT_SECTION)
        is_width = (half % 3 == 2) & (half < 3 * WIDTH_SECTION)
    else:
        is_width = half >= HALF - WIDTH_SECTION
        is_height = half >= HALF - WIDTH_SECTION - HEIGHT_SECTION
    axes = tl.where(is_width, 2.0, tl.where(is_height, 1.0, 0.0))
    q_low, q_high, q_tail = _norm_scales(query_weight, weight_offset, half, rest, HALF, SIZE)
    k_low, k_high, k_tail = _norm_scales(key_weight, weight_offset, half, rest, HALF, SIZE)

    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        position = positions + token * wide(positions_token, 1)
        time = _table_row(table, position, table_length, wide(table_row, ALIGN))
        height = _table_row(table, position + wide(positions_axis, 1), table_length, wide(table_row, ALIGN))
        width = _table_row(table, position + 2 * wide(positions_axis, 1), table_length, wide(table_row, ALIGN))
        cos = _pick(time, height, width, half, half < HALF, axes)
        sin = _pick(time, height, width, HALF + half, half < HALF, axes)
        # fmt: off
        _transform_heads(
            query + token * wide(query_row, ALIGN), query_out + token * wide(query_out_row, ALIGN),
            wide(query_head, ALIGN), wide(query_out_head, ALIGN), cos, sin, q_low, q_high, q_tail, eps, half, rest,
            query_weight is not None, QUERY_HEADS, QUERY_TILE, HALF, SIZE,
        )
        _transform_heads(
            key + token * wide(key_row, ALIGN), key_out + token * wide(key_out_row, ALIGN),
            wide(key_head, ALIGN), wide(key_out_head, ALIGN), cos, sin, k_low, k_high, k_tail, eps, half, rest,
            key_weight is not None, KEY_HEADS, KEY_TILE, HALF, SIZE,
        )
        # fmt: on


def mrope(
    launcher: Launcher,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    sections: Sequence[int],
    interleaved: bool,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    norm_weight_offset: float,
    eps: float,
    in_place: bool,
) -> tuple[Tensor, Tensor]:
    results = (query, key) if in_place else (query.new_empty(query.shape), key.new_empty(key.shape))
    q, k, q_out, k_out = (x if x.ndim == 3 else x.unflatten(1, (-1, head_size)) for x in (query, key, *results))
    half = cos_sin_cache.shape[1] // 2
    _, height_section, width_section = sections or (half, 0, 0)
    tile = launcher.tile_rows(head_size)
    launcher.launch(
        mrope_kernel,
        len(q),
        positions=positions,
        table=cos_sin_cache,
        query=q,
        key=k,
        query_out=q_out,
        key_out=k_out,
        query_weight=None if q_norm_weight is None else q_norm_weight.contiguous(),
        key_weight=None if k_norm_weight is None else k_norm_weight.contiguous(),
        weight_offset=float(norm_weight_offset),
        eps=float(eps),
        tokens=len(q),
        table_length=len(cos_sin_cache),
        positions_axis=positions.stride(0) if positions.ndim == 2 else 0,
        positions_token=positions.stride(-1),
        **aligned(
            table_row=cos_sin_cache.stride(0),
            query_row=q.stride(0),
            query_head=q.stride(1),
            key_row=k.stride(0),
            key_head=k.stride(1),
            query_out_row=q_out.stride(0),
            query_out_head=q_out.stride(1),
            key_out_row=k_out.stride(0),
            key_out_head=k_out.stride(1),
        ),
        QUERY_HEADS=q.shape[1],
        KEY_HEADS=k.shape[1],
        QUERY_TILE=min(tile, block(q.shape[1])),
        KEY_TILE=min(tile, block(k.shape[1])),
        SIZE=head_size,
        HALF=half,
        HEIGHT_SECTION=height_section,
        WIDTH_SECTION=width_section,
        INTERLEAVED=interleaved,
        HALF_BLOCK=block(half),
        REST_BLOCK=block(head_size - 2 * half),
    )
    return results
