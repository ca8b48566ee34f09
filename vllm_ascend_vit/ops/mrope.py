"""The fused mrope, as torch.ops.vllm_ascend_vit.mrope and mrope_.

The kernel is chosen inside the op, so a compiled graph does not depend on the choice.
"""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_ascend_vit.devices.base import MropeSpec
from vllm_ascend_vit.ops.selfcheck import Selection, select

_kernels: dict[tuple[Any, ...], Callable[..., tuple[Tensor, Tensor]]] = {}


def mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    mrope_section: Sequence[int],
    interleaved: bool,
    *,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    norm_weight_offset: float = 0.0,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Optionally RMS-normalise each head of `query` and `key`, then rotate it. Returns new tensors.

    positions is [3, tokens] or [tokens]. query and key are [tokens, heads * head_size] or [tokens, heads, head_size],
    with any row and head stride. cos_sin_cache is vLLM's [max_position, rotary_dim] table.
    """
    options = (mrope_section, interleaved, q_norm_weight, k_norm_weight, norm_weight_offset, eps)
    return torch.ops.vllm_ascend_vit.mrope.default(positions, query, key, cos_sin_cache, head_size, *options)


def mrope_(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    mrope_section: Sequence[int],
    interleaved: bool,
    *,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    norm_weight_offset: float = 0.0,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """`mrope` in place. Returns `query` and `key`."""
    options = (mrope_section, interleaved, q_norm_weight, k_norm_weight, norm_weight_offset, eps)
    torch.ops.vllm_ascend_vit.mrope_.default(positions, query, key, cos_sin_cache, head_size, *options)
    return query, key


def prepare_mrope(spec: MropeSpec, device: torch.device, group: ProcessGroup | None) -> Selection:
    """Choose the kernel ahead of the first call, together with the other ranks."""
    selection = select("mrope", spec, device, group)
    _kernels[(device.type, *astuple(spec))] = selection.chosen.run
    return selection


def _run(
    in_place: bool,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    table: Tensor,
    head_size: int,
    sections: list[int],
    interleaved: bool,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    offset: float = 0.0,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor] | None:
    spec = _check(positions, query, key, table, head_size, sections, interleaved, q_weight, k_weight)
    device = query.device
    known_as = (device.type, *spec)
    if known_as not in _kernels:
        prepare_mrope(MropeSpec(*spec), device, None)
    results = _kernels[known_as](
        positions, query, key, table, head_size, sections, interleaved, q_weight, k_weight, offset, eps, in_place
    )
    if not in_place:
        return results
    for target, result in zip((query, key), results, strict=True):
        if result is not target:
            target.copy_(result)
    return None


def _check(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    table: Tensor,
    head_size: int,
    sections: list[int],
    interleaved: bool,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
) -> tuple[Any, ...]:
    """Refuse what no kernel may be given. Returns MropeSpec's fields: building one would show in a decode step."""
    rows, table_shape, dtype, device = positions.shape, table.shape, query.dtype, query.device
    if rows[:-1] not in ((), (3,)) or not rows or positions.dtype not in (torch.int64, torch.int32):
        raise ValueError(
            f"positions must be int64 or int32, [tokens] or [3, tokens]; got {positions.dtype} {list(rows)}"
        )
    if len(table_shape) != 2 or table_shape[1] % 2 or not 0 < table_shape[1] <= head_size or table.stride(1) != 1:
        raise ValueError(
            f"cos_sin_cache must be [max_position, rotary_dim] with dense rows and an even rotary_dim of at most "
            f"head_size={head_size}; got {list(table_shape)}"
        )
    if (sections or len(rows) == 2) and (
        len(sections) != 3 or min(sections) < 0 or 2 * sum(sections) != table_shape[1]
    ):
        raise ValueError(f"mrope_section={sections} must be three counts that add up to {table_shape[1] // 2}")
    if key.dtype != dtype or table.dtype not in (dtype, torch.float32):
        raise ValueError(f"query is {dtype}, but key is {key.dtype} and cos_sin_cache is {table.dtype}")
    if not device == key.device == table.device == positions.device:
        raise ValueError(
            f"query is on {device}, key on {key.device}, cos_sin_cache on {table.device} "
            f"and positions on {positions.device}"
        )
    for weight in (q_weight, k_weight):
        if weight is not None and (weight.shape != (head_size,) or weight.device != device):
            raise ValueError(
                f"a norm weight must be [{head_size}] on {device}; got {list(weight.shape)} on {weight.device}"
            )
    heads = _count_heads("query", query, rows[-1], head_size), _count_heads("key", key, rows[-1], head_size)
    normed = q_weight is not None, k_weight is not None
    return dtype, table.dtype, *heads, head_size, table_shape[1], tuple(sections), interleaved, *normed


def _count_heads(name: str, x: Tensor, tokens: int, head_size: int) -> int:
    shape = x.shape
    if len(shape) in (2, 3) and shape[0] == tokens and x.stride(-1) == 1:
        if len(shape) == 3 and shape[2] == head_size:
            return shape[1]
        if len(shape) == 2 and shape[1] % head_size == 0:
            return shape[1] // head_size
    raise ValueError(
        f"{name} must be [{tokens}, heads * {head_size}] or [{tokens}, heads, {head_size}] with a dense last axis; "
        f"got shape {list(shape)} and strides {list(x.stride())}"
    )


def _fake(positions: Tensor, query: Tensor, key: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape)


_OPTIONS = (
    "Tensor cos_sin_cache, int head_size, int[] mrope_section, bool interleaved, Tensor? q_norm_weight=None, "
    "Tensor? k_norm_weight=None, float norm_weight_offset=0.0, float eps=1e-06"
)
_library = torch.library.Library("vllm_ascend_vit", "DEF")
_library.define(f"mrope(Tensor positions, Tensor query, Tensor key, {_OPTIONS}) -> (Tensor, Tensor)")
_library.define(f"mrope_(Tensor positions, Tensor(a!) query, Tensor(b!) key, {_OPTIONS}) -> ()")
_library.impl("mrope", partial(_run, False), "CompositeExplicitAutograd")
_library.impl("mrope_", partial(_run, True), "CompositeExplicitAutograd")
torch.library.register_fake("vllm_ascend_vit::mrope", _fake, lib=_library)
torch.library.register_fake("vllm_ascend_vit::mrope_", lambda *_: None, lib=_library)
