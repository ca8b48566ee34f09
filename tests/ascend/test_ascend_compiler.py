"""Huawei's compiler fits every kernel into the Unified Buffer."""

import pytest
import torch

from tests.ascend.cases import TRITON_CASES, AddLayerNorm, Mrope, RotaryPack
from tests.ascend.compilers import ascend_compiler_output, launch_of, overflowed, reached_last_step
from vllm_ascend_vit.devices.npu import TILE_ELEMENTS

CHIPS = ["Ascend910B1", "Ascend910B4", "Ascend910_9391"]
# Each chip in the dtype that it serves in, and one in the others: fp32 needs the most room.
TARGETS = [(chip, torch.bfloat16) for chip in CHIPS] + [(CHIPS[0], torch.float16), (CHIPS[0], torch.float32)]


@pytest.mark.parametrize(("chip", "dtype"), TARGETS, ids=str)
@pytest.mark.parametrize("case", TRITON_CASES.values(), ids=TRITON_CASES)
def test_kernel_fits(case, chip, dtype):
    output = ascend_compiler_output(launch_of(case, dtype, TILE_ELEMENTS), chip)
    assert reached_last_step(output), output
    assert not overflowed(output), output


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("case", [RotaryPack(16, 72), AddLayerNorm(16, 72), Mrope(1024, 8)], ids=lambda case: case.op)
def test_oversized_tiles_overflow(case, chip):
    assert overflowed(ascend_compiler_output(launch_of(case, torch.bfloat16, 32 * TILE_ELEMENTS), chip))
