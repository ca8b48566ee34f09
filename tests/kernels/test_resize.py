"""What the resize refuses. test_properties.py checks its results."""

import pytest
import torch

from tests.kernels.support import ops, refuses

STARTS, WEIGHTS = torch.arange(8, dtype=torch.int32), torch.ones(8, 2, dtype=torch.int16)


def pixels(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": pixels(8, 8, 2)}, "source must have dense rows of 3 or 4 bytes a pixel"),
        ({"source": pixels(8, 16, 3)[:, ::2]}, "source must have dense rows"),
        ({"source": torch.zeros(8, 8, 3)}, "source must be"),
        ({"source": pixels(7, 8, 3)}, "y_starts must ascend, inside the source"),
        ({"source": pixels(8, 7, 3)}, "x_starts must ascend, inside the source"),
        ({"first_row": 1}, "y_starts must ascend, inside the source"),
        ({"first_row": -1}, "first_row must not be negative"),
        ({"y_starts": STARTS.flip(0)}, "y_starts must ascend"),
        ({"x_weights": torch.ones(8, 3, dtype=torch.int16)}, "x_weights must have one tap or an even number"),
        ({"x_weights": WEIGHTS[:7]}, "x_weights must be [size, taps] = [8, *]"),
        ({"x_weights": WEIGHTS.T.contiguous().T}, "must be contiguous"),
        ({"y_shift": 0}, "a shift must be from 1 to 22"),
        ({"merge": 3}, "the resized picture must be whole tokens"),
        ({"out": pixels(3, 3, 4, 4)}, "out must be [patches, 3, side, side] = [4, 3, 4, 4]"),
        ({"out": pixels(4, 3, 4, 4).mT}, "out must have dense patches"),
    ],
)
def test_refusals(change, message):
    axes = {f"{axis}_{name}": one for axis in "xy" for name, one in [("starts", STARTS), ("weights", WEIGHTS)]}
    right = {"source": pixels(8, 8, 3), "first_row": 0, "x_shift": 1, "y_shift": 1, "merge": 2} | axes
    right["out"] = pixels(4, 3, 4, 4)
    ops.resize_into_patches(**right)
    with refuses(message):
        ops.resize_into_patches(**right | change)
