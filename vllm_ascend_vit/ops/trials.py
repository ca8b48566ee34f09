"""The inputs on which the self-check tries a candidate: strided, ragged, and different on every axis."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_vit.devices.base import Candidate, Lengths, MropeSpec, TowerSpec

Call = Callable[[], list[Tensor]]


class Inputs:
    """Seeded tensors. With `widen` they hold the same values as fp32, for working out the right answer."""

    def __init__(self, device: torch.device, widen: bool = False) -> None:
        self.device, self._widen = device, widen
        self._generator = torch.Generator("cpu").manual_seed(0)

    def place(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        values = values.to(dtype)
        return (values.float() if self._widen else values).to(self.device)

    def normal(self, *size: int, dtype: torch.dtype, mean: float = 0.0) -> Tensor:
        return self.place(torch.randn(size, generator=self._generator, dtype=torch.float32, device="cpu") + mean, dtype)

    def cos_sin(self, rows: int, size: int, dtype: torch.dtype) -> Tensor:
        angles = 7 * torch.rand(rows, size // 2, generator=self._generator, dtype=torch.float32, device="cpu")
        return self.place(torch.cat([angles.cos(), angles.sin()], dim=1), dtype)

    def integers(self, *size: int, below: int) -> Tensor:
        return torch.randint(below, size, generator=self._generator, device="cpu").to(self.device)


def frame_lengths(rows: int) -> tuple[int, int]:
    short = rows // 8 + 1
    return short, rows - short


# A trial returns its calls. The first is the usual case, and is the one timed.


def attention(candidate: Candidate, spec: TowerSpec, rows: int, inputs: Inputs) -> list[Call]:
    qkv = inputs.normal(rows, 3, spec.heads, spec.head_size, dtype=spec.dtype)
    qkv[:, 0] *= 2  # flat attention would hide a wrong scale
    if candidate.padded_head_size:
        qkv = F.pad(qkv, (0, candidate.padded_head_size - spec.head_size)).transpose(0, 1).contiguous().transpose(0, 1)
    query, key, value = qkv.unbind(1)
    short, long = frame_lengths(rows)

    def call(skipped: int) -> Call:
        lengths = Lengths((short - skipped, long), (short, long))
        out = qkv.new_full((rows - skipped, spec.heads, spec.head_size), torch.nan)
        return lambda: candidate.run(query[skipped:], key, value, lengths, spec.head_size**-0.5, out) or [out]

    return [call(skipped=0), call(skipped=short // 2)]


def rotary_pack(candidate: Candidate, spec: TowerSpec, rows: int, inputs: Inputs) -> list[Call]:
    qkv = inputs.normal(rows, 3, spec.heads, spec.head_size, dtype=spec.dtype)
    cos_sin = inputs.cos_sin(rows, spec.head_size, torch.float32)
    planar = qkv.new_full((1, 3, rows, spec.heads, spec.head_size), torch.nan).transpose(1, 2)
    padded = qkv.new_full((1, 3, rows, spec.heads, spec.head_size + 8), torch.nan).transpose(1, 2)
    windows = qkv.new_full((3, rows + 1, 3, min(spec.heads, spec.heads // 3 + 2), spec.head_size), torch.nan)[:, 1:]

    def call(out: Tensor) -> Call:
        return lambda: candidate.run(qkv, cos_sin, out) or [out]

    return [call(planar), call(padded), call(windows)]


def _add_norm(candidate: Candidate, spec: TowerSpec, rows: int, inputs: Inputs, parameters: int) -> list[Call]:
    width = spec.heads * spec.head_size
    residual, delta = (inputs.normal(rows, width, dtype=spec.dtype, mean=0.5) for _ in range(2))
    weights = [inputs.normal(width, dtype=spec.dtype) for _ in range(parameters)]
    return [lambda: list(candidate.run(residual, delta, *weights, 1e-6))]


add_layer_norm = partial(_add_norm, parameters=2)
add_rms_norm = partial(_add_norm, parameters=1)


def gelu(candidate: Candidate, spec: TowerSpec, rows: int, inputs: Inputs) -> list[Call]:
    # Below zero the sigmoid form, which is not Qwen's, is furthest off.
    usual, negative = (inputs.normal(rows, spec.heads * spec.head_size, dtype=spec.dtype, mean=m) for m in (0, -2))
    return [lambda: [candidate.run(usual)], lambda: [candidate.run(negative)]]


def mrope(candidate: Candidate, spec: MropeSpec, rows: int, inputs: Inputs) -> list[Call]:
    table = inputs.cos_sin(128, spec.rotary_size, spec.table_dtype)
    positions = inputs.integers(3, rows + 1, below=len(table))[:, :rows]
    weights = [
        inputs.normal(spec.head_size, dtype=spec.dtype, mean=1) if normed else None
        for normed in (spec.query_normed, spec.key_normed)
    ]
    sizes = [heads * spec.head_size for heads in (spec.query_heads, spec.key_heads, spec.key_heads)]
    qkv = inputs.normal(rows, sum(sizes), dtype=spec.dtype)

    def call(positions: Tensor, offset: float, in_place: bool, gated: bool = False) -> Call:
        query, key, value = qkv.clone().split(sizes, dim=1)
        if gated:  # as in Qwen3.5, a gate follows each head
            heads = query.unflatten(1, (spec.query_heads, spec.head_size))
            query = torch.stack([heads, -heads], dim=2)[:, :, 0]
        options = (table, spec.head_size, list(spec.sections), spec.interleaved, *weights, offset, 1e-6, in_place)
        return lambda: [*candidate.run(positions, query, key, *options), value]

    usual = positions if spec.sections else positions[0]
    return [
        call(usual, 0.0, in_place=False),
        call(usual, 1.0, in_place=True),
        call(positions[1], 0.0, in_place=False),
        call(usual, 1.0, in_place=False, gated=True),
    ]
