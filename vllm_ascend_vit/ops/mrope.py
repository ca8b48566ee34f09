"""The fused mrope, as torch.ops.vllm_ascend_vit.mrope and mrope_.

The kernel is chosen inside the op, so a compiled graph does not depend on the choice. Gradients are the
reference's; under inference mode, as in a server, the dispatcher never reaches the code that provides them.
"""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.distributed import ProcessGroup

from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.devices.base import MropeSpec
from vllm_ascend_vit.ops import reference
from vllm_ascend_vit.ops.selfcheck import Selection, require_supported_dtype, select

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
    if forward_ad._current_level >= 0:  # torch would drop the tangents without a word
        raise NotImplementedError("mrope has no forward-mode derivative")
    device = query.device
    known_as = (device.type, *spec)
    if known_as not in _kernels:
        require_supported_dtype(query.dtype)
        prepare_mrope(MropeSpec(*spec), device, None)
    try:
        results = _kernels[known_as](
            positions, query, key, table, head_size, sections, interleaved, q_weight, k_weight, offset, eps, in_place
        )
    except (IndexError, RuntimeError) as error:
        if not device_for(device).synchronous:  # the failure may be that of any earlier launch
            raise
        _require_inside(positions, len(table))
        raise ValueError(str(error)) from error  # overlapping tensors and the like, which only the kernel can see
    if not in_place:
        return results
    for target, result in zip((query, key), results, strict=True):
        if result is not target:
            target.copy_(result)
    torch.autograd.graph.increment_version((query, key))  # a kernel writes behind autograd's back
    return None


def _require_inside(positions: Tensor, rows: int) -> None:
    if len(outside := positions[(positions < 0) | (positions >= rows)]):
        raise ValueError(f"position {outside[0]} is outside cos_sin_cache, which has {rows} rows") from None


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


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.others = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))


def _backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    arguments = [
        other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others, strict=True)
    ]
    wanted = {place: arguments[place] for place, needed in enumerate(ctx.needs_input_grad) if needed}

    def rotate(varied: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
        given: list[Any] = [varied.get(place, x) for place, x in enumerate([*arguments, False])]
        return reference.mrope(*given)

    (found,) = torch.func.vjp(rotate, wanted)[1](gradients)
    return tuple(found.get(place) for place in range(len(ctx.needs_input_grad)))


def _in_place_with_gradients(positions: Tensor, query: Tensor, key: Tensor, *options: Any) -> None:
    """torch takes no backward formula for an op that mutates, but it has one for a copy."""
    ops = torch.ops.vllm_ascend_vit
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in (query, key, *options)):
        results = ops.mrope.default(positions, query.clone(), key.clone(), *options)
        for target, result in zip((query, key), results, strict=True):
            target.copy_(result)
    else:
        with torch._C._AutoDispatchBelowAutograd():
            ops.mrope_.default(positions, query, key, *options)


_OPTIONS = (
    "Tensor cos_sin_cache, int head_size, int[] mrope_section, bool interleaved, Tensor? q_norm_weight=None, "
    "Tensor? k_norm_weight=None, float norm_weight_offset=0.0, float eps=1e-06"
)
_library = torch.library.Library("vllm_ascend_vit", "DEF")
_library.define(f"mrope(Tensor positions, Tensor query, Tensor key, {_OPTIONS}) -> (Tensor, Tensor)")
_library.define(f"mrope_(Tensor positions, Tensor(a!) query, Tensor(b!) key, {_OPTIONS}) -> ()")
_library.impl("mrope", partial(_run, False), "CompositeExplicitAutograd")
_library.impl("mrope_", partial(_run, True), "CompositeExplicitAutograd")
_library.impl("mrope_", _in_place_with_gradients, "Autograd")
torch.library.register_autograd("vllm_ascend_vit::mrope", _backward, setup_context=_save_arguments, lib=_library)
torch.library.register_fake("vllm_ascend_vit::mrope", _fake, lib=_library)
torch.library.register_fake("vllm_ascend_vit::mrope_", lambda *_: None, lib=_library)
