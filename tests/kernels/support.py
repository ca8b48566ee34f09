"""The extension's ops, and memory layouts that expose a kernel's stray reads and writes."""

import contextlib
import ctypes
import importlib
import mmap
import re

import pytest
import torch

importlib.import_module("vllm_ascend_vit._C")
ops = torch.ops.vllm_ascend_vit_cpu

INSTRUCTION_SETS = ops.instruction_sets()
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


@contextlib.contextmanager
def using(instruction_set):
    before = ops.use_instruction_set(instruction_set)
    try:
        yield
    finally:
        ops.use_instruction_set(before)


def refuses(message):
    return pytest.raises(RuntimeError, match=re.escape(message))


def assert_attention_is_refused(instruction_set):
    query, key, value, out = torch.zeros(4, 1, 1, 8, dtype=torch.bfloat16)
    with refuses(f"attention needs the instruction set avx512_bf16, but the one in use is {instruction_set}"):
        ops.attention(query, key, value, [1], [1], 1.0, out)


needs_attention = pytest.mark.skipif("avx512_bf16" not in INSTRUCTION_SETS, reason="attention needs AVX-512 bf16")


def _before_guard_page(count, dtype):
    """Untouched memory that ends at a page which faults. Unlike AddressSanitizer, that also catches masked moves."""
    size = count * dtype.itemsize
    usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    assert _mprotect(pages.data_ptr() + usable, mmap.PAGESIZE, 0) == 0
    return pages[usable - size : usable].view(dtype)


def _lay_out(x, strides):
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=True)) if x.numel() else 0
    memory = _before_guard_page(extent, x.dtype)
    return memory, memory.as_strided(x.shape, strides)


class Scattered:
    """A copy of x with `gap` elements between its rows on every axis, and a guard page right after its last element.

    The gaps hold NaN (-1 for integers), so reading one spoils the result.
    """

    def __init__(self, x, gap):
        strides = [1]
        for size in reversed(x.shape[1:]):
            strides.insert(0, strides[0] * max(size, 1) + gap)
        self._memory, self.tensor = _lay_out(x, strides)
        self._memory.view(torch.int8).fill_(-1)
        self.tensor.copy_(x)

    def assert_gaps_untouched(self):
        gaps = self._memory.clone()
        gaps.as_strided(self.tensor.shape, self.tensor.stride()).unsqueeze(-1).view(torch.int8).fill_(-1)
        assert (gaps.view(torch.int8) == -1).all()


def scattered(x, gap):
    return None if x is None else Scattered(x, gap).tensor


def far_apart(x, axis=0):
    """A copy of x whose last index on `axis` lies past 2^31 elements. Only the pages that hold it are touched."""
    strides = list(x.contiguous().stride())
    strides[axis] = 2**31 // (x.shape[axis] - 1) + 1
    return _lay_out(x, strides)[1].copy_(x)


def assert_rounded_once(actual, exact, magnitude=None):
    """Within half a last place of the float64 result, plus fp32's error on terms of the given magnitude."""
    assert actual.shape == exact.shape
    if not exact.numel():
        return
    info = torch.finfo(actual.dtype)
    magnitude = exact.abs().max() if magnitude is None else magnitude
    arithmetic = 4 * torch.finfo(torch.float32).eps * magnitude
    allowed = info.eps / 2 * exact.abs().clamp(min=info.smallest_normal) + arithmetic
    assert ((actual.double() - exact).abs() / allowed).max() <= 1
