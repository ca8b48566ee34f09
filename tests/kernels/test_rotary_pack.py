import pytest
import torch

from tests.kernels import exact
from tests.kernels.support import assert_rounded_once, each_dtype, far_apart, ops, refuses


def arguments(patches=5, heads=4, size=8, windows=2, window_heads=2, padded_size=8, dtype=torch.float32):
    return {
        "qkv": torch.randn(patches, 3, heads, size).to(dtype),
        "cos_sin": torch.randn(patches, size),
        "out": torch.full((windows, patches, 3, window_heads, padded_size), torch.nan, dtype=dtype),
    }


def check(qkv, cos_sin, out):
    ops.rotary_pack(qkv, cos_sin, out)
    expected = exact.rotary_pack(qkv, cos_sin, len(out), *out.shape[3:])
    assert_rounded_once(out, expected)
    assert torch.equal(out[:, :, 2].double(), expected[:, :, 2])
    assert not out[..., qkv.shape[-1] :].any()


@each_dtype
@pytest.mark.parametrize(("size", "padded_size"), [(64, 64), (72, 72), (72, 128), (80, 80)])
def test_head_sizes(instruction_set, size, padded_size, dtype):
    check(**arguments(size=size, padded_size=padded_size, dtype=dtype))


@pytest.mark.parametrize(("heads", "windows", "window_heads"), [(16, 1, 16), (16, 3, 6), (20, 8, 3), (2, 4, 1)])
def test_windows(heads, windows, window_heads):
    check(**arguments(heads=heads, windows=windows, window_heads=window_heads))


def test_out_may_be_head_major():
    check(**arguments() | {"out": torch.empty(3, 2, 2, 5, 8).permute(1, 3, 0, 2, 4)})


def test_more_than_65535_patches(threads):
    check(**arguments(patches=70_001, heads=2, window_heads=1, dtype=torch.bfloat16))


@pytest.mark.parametrize(("name", "axis"), [("qkv", 0), ("out", 0), ("out", 1)])
def test_offsets_past_2_to_the_31(instruction_set, name, axis):
    args = arguments(windows=1 if axis else 2, dtype=torch.bfloat16)
    check(**args | {name: far_apart(args[name], axis)})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("qkv", torch.zeros(5, 2, 4, 8), "qkv must be [patches, 3, heads, size] = [*, 3, *, *], got [5, 2, 4, 8]"),
        ("qkv", torch.zeros(5, 3, 4, 7), "qkv's head size must be even and positive, got 7"),
        ("qkv", torch.zeros(5, 3, 4, 16)[..., ::2], "qkv must have a dense last axis, got strides [192, 64, 16, 2]"),
        ("cos_sin", torch.zeros(4, 8), "cos_sin must be [patches, size] = [5, 8], got [4, 8]"),
        ("cos_sin", torch.zeros(5, 8).half(), "cos_sin must be float32, got float16"),
        ("out", torch.zeros(2, 4, 3, 2, 8), "= [*, 5, 3, *, *], got [2, 4, 3, 2, 8]"),
        ("out", torch.zeros(2, 5, 3, 5, 8), "out has 5 heads a window, but qkv has only 4"),
        ("out", torch.zeros(2, 5, 3, 2, 6), "out's head size 6 is less than qkv's 8"),
        ("out", torch.zeros(2, 5, 3, 2, 8).half(), "out must be float32, got float16"),
        ("out", torch.zeros(5, 3, 2, 8).expand(2, 5, 3, 2, 8), "out is written, so it must not overlap itself"),
    ],
)
def test_bad_input(name, value, message):
    with refuses(message):
        ops.rotary_pack(**arguments() | {name: value})


def test_out_must_not_be_qkv():
    args = arguments()
    with refuses("out is written, so it must not share memory with qkv"):
        ops.rotary_pack(**args | {"out": args["qkv"][None]})
