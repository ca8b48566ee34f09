"""The residual sum and the LayerNorm or RMSNorm after it, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend_vit.devices.triton.launcher import Launcher, aligned, block
from vllm_ascend_vit.devices.triton.tiles import kernel, load_fp32, wide


@kernel
def add_norm_kernel(
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    patches: tl.int64,
    residual_row: tl.int64,
    delta_row: tl.int64,
    out_row: tl.int64,
    ALIGN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
) -> None:
    """With no bias it is RMSNorm, which does not subtract the mean either."""
    columns = tl.arange(0, WIDTH_BLOCK)[None, :]
    in_row = columns < WIDTH
    scale = load_fp32(weight + columns, in_row)
    if bias is not None:
        shift, counted = load_fp32(bias + columns, in_row), in_row.to(tl.float32)

    for task in range(tl.program_id(0), tl.cdiv(patches, ROWS), tl.num_programs(0)):
        rows = tl.cast(task * ROWS, tl.int32) + tl.arange(0, ROWS)[:, None]
        mask = (rows < patches.to(tl.int32)) & in_row
        stream = residual + rows * wide(residual_row, ALIGN) + columns
        total = load_fp32(stream, mask) + load_fp32(delta + rows * wide(delta_row, ALIGN) + columns, mask)
        rounded = total.to(residual.dtype.element_ty)  # the norm sees what the next layer will
        tl.store(stream, rounded, mask=mask)

        x = rounded.to(tl.float32)
        if bias is not None:
            x = (x - tl.sum(x, axis=1)[:, None] / WIDTH) * counted
        inverse = 1.0 / tl.sqrt(tl.sum(x * x, axis=1) / WIDTH + eps)
        normed = x * inverse[:, None] * scale
        if bias is not None:
            normed += shift
        tl.store(out + rows * wide(out_row, ALIGN) + columns, normed.to(out.dtype.element_ty), mask=mask)


def add_rms_norm(
    launcher: Launcher, residual: Tensor, delta: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return add_layer_norm(launcher, residual, delta, weight, None, eps)


def add_layer_norm(
    launcher: Launcher, residual: Tensor, delta: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    patches, width = residual.shape
    out = residual.new_empty(patches, width)
    rows = launcher.tile_rows(width)
    launcher.launch(
        add_norm_kernel,
        triton.cdiv(patches, rows),
        residual=residual,
        delta=delta,
        weight=weight,
        bias=bias,
        out=out,
        eps=eps,
        patches=patches,
        **aligned(residual_row=residual.stride(0), delta_row=delta.stride(0), out_row=width),
        WIDTH=width,
        ROWS=rows,
        WIDTH_BLOCK=block(width),
    )
    return out, residual
