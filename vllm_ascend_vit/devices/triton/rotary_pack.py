"""The tower's rotary, fused with laying out and padding Q, K and V."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend_vit.devices.triton.launcher import Launcher, aligned, block
from vllm_ascend_vit.devices.triton.tiles import kernel, load_fp32, store_rotated, wide


@kernel
def rotary_pack_kernel(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    out: tl.tensor,
    patches: tl.int64,
    heads: tl.int64,
    windows: tl.int64,
    window_heads: tl.int64,
    qkv_row: tl.int64,
    qkv_part: tl.int64,
    qkv_head: tl.int64,
    cos_sin_row: tl.int64,
    out_window: tl.int64,
    out_row: tl.int64,
    out_part: tl.int64,
    out_head: tl.int64,
    ALIGN: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    ZEROS_BLOCK: tl.constexpr,
    PADDED_BLOCK: tl.constexpr,
) -> None:
    """A task is ROWS patches of one window. Its cosines and sines are read once, for all of its heads."""
    HALF: tl.constexpr = SIZE // 2
    half = tl.arange(0, HALF_BLOCK)[None, :]
    zeros = tl.arange(0, ZEROS_BLOCK)[None, :]
    padded = tl.arange(0, PADDED_BLOCK)[None, :]

    for task in range(tl.program_id(0), tl.cdiv(patches, ROWS) * windows, tl.num_programs(0)):
        window = task % windows
        first_head = tl.minimum(window * heads // windows, heads - window_heads)
        rows = (task // windows * ROWS).to(tl.int32) + tl.arange(0, ROWS)[:, None]
        live = rows < patches.to(tl.int32)
        in_half = live & (half < HALF)
        angles = cos_sin + rows * wide(cos_sin_row, ALIGN) + half
        cos, sin = load_fp32(angles, in_half), load_fp32(angles + HALF, in_half)

        for head in range(window_heads):
            for part in tl.static_range(3):
                source = qkv + part * wide(qkv_part, ALIGN) + (first_head + head) * wide(qkv_head, ALIGN)
                source += rows * wide(qkv_row, ALIGN)
                target = out + window * wide(out_window, ALIGN) + part * wide(out_part, ALIGN)
                target = target + head * wide(out_head, ALIGN) + rows * wide(out_row, ALIGN)
                if part == 2:
                    value = tl.load(source + padded, mask=live & (padded < SIZE), other=0.0)
                    tl.store(target + padded, value, mask=live & (padded < PADDED))
                else:
                    low, high = load_fp32(source + half, in_half), load_fp32(source + HALF + half, in_half)
                    store_rotated(target + half, in_half, low, high, cos, sin, HALF)
                    if PADDED > SIZE:
                        tl.store(target + SIZE + zeros, 0.0, mask=live & (zeros < PADDED - SIZE))


def rotary_pack(launcher: Launcher, qkv: Tensor, cos_sin: Tensor, out: Tensor) -> None:
    patches, _, heads, size = qkv.shape
    windows, _, _, window_heads, padded = out.shape
    rows = launcher.tile_rows(padded)
    launcher.launch(
        rotary_pack_kernel,
        triton.cdiv(patches, rows) * windows,
        qkv=qkv,
        cos_sin=cos_sin,
        out=out,
        patches=patches,
        heads=heads,
        windows=windows,
        window_heads=window_heads,
        **aligned(
            qkv_row=qkv.stride(0),
            qkv_part=qkv.stride(1),
            qkv_head=qkv.stride(2),
            cos_sin_row=cos_sin.stride(0),
            out_window=out.stride(0),
            out_row=out.stride(1),
            out_part=out.stride(2),
            out_head=out.stride(3),
        ),
        SIZE=size,
        PADDED=padded,
        ROWS=rows,
        HALF_BLOCK=block(size // 2),
        ZEROS_BLOCK=block(padded - size),
        PADDED_BLOCK=block(padded),
    )
