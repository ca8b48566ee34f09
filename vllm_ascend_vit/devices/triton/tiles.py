"""What the kernels share."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl


def kernel(function: Callable[..., None], any_address: Sequence[str] = ()) -> Any:
    """`triton.jit`, but neither an integer's value nor the alignment of `any_address` causes another compilation."""
    parameters = inspect.signature(function).parameters.values()
    integers = [parameter.name for parameter in parameters if parameter.annotation is tl.int64]
    return triton.jit(function, do_not_specialize=[*integers, *any_address])


@triton.jit
def wide(stride: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """A stride in 64 bits, so that no offset made from it overflows."""
    return (stride.to(tl.int64) // ALIGN) * ALIGN


@triton.jit
def load_fp32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store_rotated(
    pointers: tl.tensor,
    mask: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    """Rotate the two halves of each head, and store them HALF apart."""
    tl.store(pointers, (low * cos - high * sin).to(pointers.dtype.element_ty), mask=mask)
    tl.store(pointers + HALF, (high * cos + low * sin).to(pointers.dtype.element_ty), mask=mask)
