import pytest
import torch
import torch.nn.functional as F

from tests.kernels.support import assert_rounded_once, each_dtype, far_apart, ops, refuses


def check(x):
    before = x.double().clone()
    ops.gelu_(x)
    assert_rounded_once(x, F.gelu(before, approximate="tanh"), before.abs() + 2.0**-104)  # subnormals may flush


@each_dtype
def test_the_whole_curve(instruction_set, dtype):
    check(torch.linspace(-12, 12, 7 * 4304).view(7, -1).to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_finite_16_bit_value(instruction_set, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    check(values[values.isfinite()][None])


def test_nan_stays_nan(instruction_set):
    x = torch.full((1, 3), torch.nan)
    ops.gelu_(x)
    assert x.isnan().all()


def test_offsets_past_2_to_the_31(instruction_set):
    check(far_apart(torch.randn(5, 8).bfloat16()))


def test_bad_input():
    with refuses("x must be [patches, width] = [*, *], got [8]"):
        ops.gelu_(torch.zeros(8))
    with refuses("x must have a dense last axis"):
        ops.gelu_(torch.zeros(8, 5).T)
