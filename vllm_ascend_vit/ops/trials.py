"""The inputs on which the self-check tries a candidate: strided, ragged, and different on every axis.

They include each variant that serving uses, since a device compiles or picks another binary for each.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_vit.devices.base import Candidate, Lengths, MropeSpec, TowerSpec
from vllm_ascend_vit.settings import OpName

Call = Callable[[], list[Tensor]]
Trial = Callable[[Candidate, Any, int, "Inputs"], Iterator[Call]]

_CHECKED_ROWS = 75
_SAMPLED_QUERIES = 32


class Inputs:
    """Seeded tensors. With `widen` they hold the same values as fp32, for working out the right answer."""

    def __init__(self, device: torch.device, widen: bool = False) -> None:
        self.device, self.widen = device, widen
        self._generator = torch.Generator("cpu").manual_seed(0)

    def place(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        values = values.to(dtype)
        return (values.float() if self.widen else values).to(self.device)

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


def usual_call(op: OpName, candidate: Candidate, spec: TowerSpec | MropeSpec, rows: int, inputs: Inputs) -> Call:
    """The call to time, which is a trial's first."""
    return next(_TRIALS[op](candidate, spec, rows, inputs))


def checked_calls(
    op: OpName, candidate: Candidate, spec: TowerSpec | MropeSpec, long_rows: int, inputs: Inputs
) -> Iterator[Call]:
    """The calls whose results are compared. Attention kernels tile by length, so they also get `long_rows`."""
    yield from _TRIALS[op](candidate, spec, _CHECKED_ROWS, inputs)
    if op == "attention" and isinstance(spec, TowerSpec):
        yield from _long_attention(candidate, spec, long_rows + 4, inputs)


def _planes(candidate: Candidate, spec: TowerSpec, rows: int, inputs: Inputs) -> Iterator[Tensor]:
    """Q, K and V as [3, rows, heads, size], for each head count."""
    qkv = inputs.normal(rows, 3, spec.heads, spec.head_size, dtype=spec.dtype)
    qkv[:, 0] *= 2  # flat attention would hide a wrong scale
    for heads in dict.fromkeys((spec.heads, *spec.shared_heads)):
        planes = qkv[:, :, :heads].transpose(0, 1)
        if candidate.padded_head_size:
            planes = F.pad(planes, (0, candidate.padded_head_size - spec.head_size)).contiguous()
        yield planes


def _attend(candidate: Candidate, spec: TowerSpec, query: Tensor, planes: Tensor, lengths: Lengths) -> Call:
    out = query.new_full((len(query), spec.heads, spec.head_size), torch.nan)[:, : query.shape[1]]
    _, key, value = planes
    return lambda: candidate.run(query, key, value, lengths, spec.head_size**-0.5, out) or [out]


def _attention(candidate: Candidate, spec: TowerSpec, rows: int, inputs: Inputs) -> Iterator[Call]:
    images = short, long = frame_lengths(rows)
    video = (4,) * (rows // 8) + (rows - rows // 8 * 4,)
    for planes in _planes(candidate, spec, rows, inputs):
        # A rank's piece of shared frames can start at any query.
        for queries, keys in ((images, images), ((short // 2, long), images), ((1, *video[1:]), video)):
            yield _attend(candidate, spec, planes[0, rows - sum(queries) :], planes, Lengths(queries, keys))


def _long_attention(candidate: Candidate, spec: TowerSpec, rows: int, inputs: Inputs) -> Iterator[Call]:
    """One large frame. The right answer would take a CPU seconds, so it is worked out for a sample of the queries."""
    step = rows // _SAMPLED_QUERIES + 1
    before, after = (step, 1) if inputs.widen else (1, step)

    def sampled(call: Call) -> list[Tensor]:
        return [out[::after] for out in call()]

    for planes in _planes(candidate, spec, rows, inputs):
        query = planes[0, ::before]
        yield partial(sampled, _attend(candidate, spec, query, planes, Lengths((len(query),), (rows,))))


def _rotary_pack(candidate: Candidate, spec: TowerSpec, rows: int, inputs: Inputs) -> Iterator[Call]:
    qkv = inputs.normal(rows, 3, spec.heads, spec.head_size, dtype=spec.dtype)
    cos_sin = inputs.cos_sin(rows, spec.head_size, torch.float32)

    def call(out: Tensor) -> Call:
        return lambda: candidate.run(qkv, cos_sin, out) or [out]

    # For whole frames, then for the exchange.
    yield call(
        qkv.new_full((1, 3, rows, spec.heads, spec.padded_head_size or spec.head_size), torch.nan).transpose(1, 2)
    )
    yield call(qkv.new_full((3, rows + 1, 3, min(spec.heads, spec.heads // 3 + 2), spec.head_size), torch.nan)[:, 1:])


def _add_norm(candidate: Candidate, spec: TowerSpec, rows: int, inputs: Inputs, parameters: int) -> Iterator[Call]:
    width = spec.heads * spec.head_size
    residual, delta = (inputs.normal(rows, width, dtype=spec.dtype, mean=0.5) for _ in range(2))
    weights = [inputs.normal(width, dtype=spec.dtype) for _ in range(parameters)]
    yield lambda: list(candidate.run(residual, delta, *weights, 1e-6))


def _gelu(candidate: Candidate, spec: TowerSpec, rows: int, inputs: Inputs) -> Iterator[Call]:
    # Below zero the sigmoid form, which is not Qwen's, is furthest off.
    for mean in (0, -2):
        yield partial(
            lambda x: [candidate.run(x)], inputs.normal(rows, spec.heads * spec.head_size, dtype=spec.dtype, mean=mean)
        )


def _mrope(candidate: Candidate, spec: MropeSpec, rows: int, inputs: Inputs) -> Iterator[Call]:
    table = inputs.cos_sin(128, spec.rotary_size, spec.table_dtype)
    positions = inputs.integers(3, rows + 1, below=len(table))[:, :rows]
    weights = [
        inputs.normal(spec.head_size, dtype=spec.dtype, mean=1) if normed else None
        for normed in (spec.query_normed, spec.key_normed)
    ]

    def call(positions: Tensor, offset: float, in_place: bool, gated: bool = False) -> Call:
        sizes = [heads * spec.head_size for heads in (spec.query_heads * (1 + gated), spec.key_heads, spec.key_heads)]
        query, key, value = inputs.normal(positions.shape[-1], sum(sizes), dtype=spec.dtype).split(sizes, dim=1)
        if gated:  # as in Qwen3.5, a gate follows each head
            query = query.unflatten(1, (spec.query_heads, 2, spec.head_size))[:, :, 0]
        options = (table, spec.head_size, list(spec.sections), spec.interleaved, *weights, offset, 1e-6, in_place)
        return lambda: [*candidate.run(positions, query, key, *options), value]

    usual = positions if spec.sections else positions[0]
    yield call(usual, 0.0, in_place=False)
    yield call(usual, 1.0, in_place=True)
    yield call(positions[1], 0.0, in_place=False)
    yield call(usual, 1.0, in_place=False, gated=True)
    yield call(usual[..., :1], 0.0, in_place=False)


_TRIALS: dict[OpName, Trial] = {
    "attention": _attention,
    "rotary_pack": _rotary_pack,
    "add_layer_norm": partial(_add_norm, parameters=2),
    "add_rms_norm": partial(_add_norm, parameters=1),
    "gelu": _gelu,
    "mrope": _mrope,
}
