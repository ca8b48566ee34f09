import pytest
import torch

from tests.kernels import exact
from tests.kernels.support import assert_rounded_once, each_dtype, far_apart, ops, refuses


def arguments(patches=5, width=8, dtype=torch.float32):
    residual, delta = torch.randn(2, patches, width).to(dtype)
    weight, bias = torch.randn(2, width).to(dtype)
    return {"residual": residual, "delta": delta, "weight": weight, "bias": bias, "eps": 1e-6}


def check(residual, delta, weight, bias, eps):
    total = residual + delta
    normed = ops.add_layer_norm(residual, delta, weight, bias, eps)
    assert torch.equal(residual, total)
    assert normed.dtype == residual.dtype
    assert_rounded_once(normed, *exact.layer_norm(total, weight, bias, eps))


@each_dtype
@pytest.mark.parametrize("width", [768, 1024, 1152, 1155])
def test_widths(instruction_set, width, dtype):
    check(**arguments(width=width, dtype=dtype))


@each_dtype
def test_a_mean_in_the_thousands_does_not_swamp_the_variance(instruction_set, dtype):
    args = arguments(width=1155, dtype=dtype)
    args["residual"].mul_(8).add_(4000)
    check(**args)


def test_float16_whose_squares_overflow(instruction_set):
    args = arguments(width=1152, dtype=torch.float16)
    args["residual"] *= 8000
    check(**args)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_adds_and_rounds_as_in_torch(instruction_set, dtype):
    """Ties, subnormals, overflow, infinities and NaN, through each build's own conversions."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 64)
    ones = torch.ones(64, dtype=dtype)
    # AVX-512's rounding instruction flushes bfloat16's subnormals, which are below 1.2e-38.
    flushed = torch.finfo(dtype).smallest_normal if (instruction_set, dtype) == ("avx512_bf16", torch.bfloat16) else 0
    for delta in torch.zeros_like(values), values.roll(1), values.roll(777), values[torch.randperm(len(values))]:
        residual = values.clone()
        ops.add_layer_norm(residual, delta, ones, ones, 1e-6)
        torch.testing.assert_close(residual, values + delta, rtol=0, atol=flushed, equal_nan=True)


def test_more_than_65535_patches(threads):
    check(**arguments(patches=70_001, dtype=torch.bfloat16))


@pytest.mark.parametrize("name", ["residual", "delta"])
def test_offsets_past_2_to_the_31(instruction_set, name):
    args = arguments(dtype=torch.bfloat16)
    check(**args | {name: far_apart(args[name])})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("residual", torch.zeros(1, 5, 8), "residual must be [patches, width] = [*, *], got [1, 5, 8]"),
        ("residual", torch.zeros(8, 5).T, "residual must have a dense last axis, got strides [1, 5]"),
        ("residual", torch.zeros(12).unfold(0, 8, 1), "must not overlap itself, got shape [5, 8] with strides [1, 1]"),
        ("delta", torch.zeros(1, 8), "delta must be [patches, width] = [5, 8], got [1, 8]"),
        ("delta", torch.zeros(5, 8).half(), "delta must be float32, got float16"),
        ("weight", torch.zeros(9), "weight must be [width] = [8], got [9]"),
        ("weight", torch.zeros(8).half(), "weight must be float32, got float16"),
        ("bias", torch.zeros(9), "bias must be [width] = [8], got [9]"),
        ("bias", torch.zeros(8).half(), "bias must be float32, got float16"),
        ("bias", None, "bias must be a tensor, got None"),
        ("eps", float("nan"), "eps must not be negative, got nan"),
    ],
)
def test_bad_input(name, value, message):
    with refuses(message):
        ops.add_layer_norm(**arguments() | {name: value})


def test_a_tensor_whose_memory_was_freed_is_refused():
    args = arguments() | {"delta": torch.zeros(5, 8)}
    args["delta"].untyped_storage().resize_(0)
    with refuses("delta has shape [5, 8] but no memory"):
        ops.add_layer_norm(**args)


@each_dtype
@pytest.mark.parametrize("width", [1280, 1283])
def test_rms_norm_neither_centres_nor_shifts(instruction_set, width, dtype):
    args = arguments(width=width, dtype=dtype)
    residual, delta, weight = 3000 * args["residual"] + 2000, args["delta"], args["weight"]
    total = residual + delta
    normed = ops.add_rms_norm(residual, delta, weight, 1e-6)
    wanted = torch.nn.functional.rms_norm(total.double(), [width], weight.double(), 1e-6)
    assert torch.equal(residual, total)
    assert_rounded_once(normed, wanted, wanted.abs())
