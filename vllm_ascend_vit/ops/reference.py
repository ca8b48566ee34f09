"""Each op's contract, as plain PyTorch. Arithmetic is fp32 whatever the tensors hold, and rounds once."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_vit.devices.base import Lengths


def _rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotate the leading columns of x [rows, heads, size] by cos_sin [rows, cosines then sines]. Returns fp32."""
    cos, sin = cos_sin.float().unsqueeze(1).chunk(2, dim=-1)
    half = cos.shape[-1]
    low, high, rest = x.float().split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def _frequency_axes(sections: Sequence[int], interleaved: bool, device: torch.device) -> Tensor:
    """The row of `positions` that drives each frequency. Made on the device: a captured graph cannot copy it there."""
    time, height, width = sections
    index = torch.arange(time + height + width, device=device)
    if interleaved:
        axes = index % 3
        return axes * (index < torch.where(axes == 1, 3 * height, 3 * width))
    return (index >= time).long() + (index >= time + height)


def mrope(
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
    """RMS-normalise each head that has a weight, then rotate it.

    Returns new contiguous tensors of the inputs' shapes. With `in_place`, a kernel may instead overwrite
    `query` and `key` and return them.
    """
    rows = F.embedding(positions, cos_sin_cache)  # unlike indexing, refuses negative positions
    if positions.ndim == 2:
        axes = _frequency_axes(sections, interleaved, rows.device).repeat(2)
        rows = rows.gather(0, axes.expand(1, *rows.shape[1:]))[0]

    def transform(x: Tensor, weight: Tensor | None) -> Tensor:
        heads = (x if x.ndim == 3 else x.unflatten(1, (-1, head_size))).float()
        if weight is not None:
            heads = F.rms_norm(heads, (head_size,), weight.float() + norm_weight_offset, eps)
        return _rotate(heads, rows).to(x.dtype).reshape(x.shape).contiguous()

    return transform(query, q_norm_weight), transform(key, k_norm_weight)


def rotary_pack(qkv: Tensor, cos_sin: Tensor, out: Tensor) -> None:
    """Rotate Q and K, and lay Q, K and V out for attention or for the exchange.

    qkv is [patches, 3, heads, size] and cos_sin is fp32 [patches, size]. out is
    [windows, patches, 3, window_heads, padded_size] with any strides but a dense last axis. Window w takes the heads
    from min(w * heads // windows, heads - window_heads), so neighbours overlap where heads don't divide.
    Columns past `size` become zero.
    """
    heads, size = qkv.shape[2:]
    windows, window_heads = out.shape[0], out.shape[3]
    rotated = _rotate(qkv[:, :2].flatten(1, 2), cos_sin).unflatten(1, (2, heads))
    out[..., size:] = 0
    for index, window in enumerate(out):
        first = min(index * heads // windows, heads - window_heads)
        window[:, :2, :, :size] = rotated[:, :, first : first + window_heads]
        window[:, 2, :, :size] = qkv[:, 2, first : first + window_heads]


def add_layer_norm(residual: Tensor, delta: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return LayerNorm(residual + delta) and the sum, both [patches, width]. The sum may overwrite `residual`."""
    residual = residual.add_(delta)
    return F.layer_norm(residual, weight.shape, weight, bias, eps), residual


def add_rms_norm(residual: Tensor, delta: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`add_layer_norm` with RMSNorm."""
    residual = residual.add_(delta)
    return F.rms_norm(residual.float(), weight.shape, weight.float(), eps).to(residual.dtype), residual


def gelu(x: Tensor) -> Tensor:
    """The tanh form. The result may overwrite `x`."""
    return torch.ops.aten.gelu_(x, approximate="tanh")


def attention(query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, scale: float, out: Tensor) -> None:
    """Unmasked attention within each frame. No frame is empty.

    Tensors are [rows, heads, size] with any strides but a dense last axis. Where the inputs' heads are padded,
    `out` is narrower and takes the leading columns.
    """
    frames = zip(
        query.split(lengths.queries),
        key.split(lengths.keys),
        value.split(lengths.keys),
        out.split(lengths.queries),
        strict=True,
    )
    for *inputs, frame_out in frames:
        q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in inputs)
        frame_out.copy_(F.scaled_dot_product_attention(q, k, v, scale=scale)[0, ..., : out.shape[-1]].transpose(0, 1))
