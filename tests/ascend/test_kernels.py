"""Every candidate against the reference: on the accelerator if there is one, else interpreted on the NPU stand-in."""

import pytest
import torch

from tests.ascend.cases import (
    TABLE_LENGTH,
    THREE_ROW_CASES,
    TRITON_CASES,
    VENDOR_CASES,
    Memory,
    Mrope,
    assert_matches_reference,
    with_distant_rows,
)
from tests.ascend.hardware import ACCELERATOR
from tests.ascend.stand_in import StandInNpu
from vllm_ascend_vit.ops import reference

CASES = TRITON_CASES | VENDOR_CASES
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(scope="module")
def device():
    return ACCELERATOR or StandInNpu()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_candidates_match_the_reference(device, case, dtype):
    candidates = case.candidates(device, dtype)
    assert any(candidate.ours for candidate in candidates) == (case in TRITON_CASES.values())
    for candidate in candidates:
        # The interpreter rounds to bf16 by truncation; test_lowering.py covers our kernels in that dtype.
        if ACCELERATOR or not (candidate.ours and dtype == torch.bfloat16):
            assert_matches_reference(case, candidate, dtype, device.type)


def test_positions_outside_the_table_take_its_nearest_row(device):
    case = Mrope(4, 2, tokens=4)
    wild = torch.tensor([-1, TABLE_LENGTH, 2**40, -(2**40)]).repeat(3, 1)
    _, *arguments = case.arguments(Memory(torch.float32, "cpu"))
    expected = reference.mrope(wild.clamp(0, TABLE_LENGTH - 1), *arguments)
    for candidate in case.candidates(device, torch.float32):
        _, *arguments = case.arguments(Memory(torch.float32, device.type))
        torch.testing.assert_close(candidate.run(wild.to(device.type), *arguments), expected, check_device=False)


@pytest.mark.parametrize("case", THREE_ROW_CASES.values(), ids=THREE_ROW_CASES)
def test_offsets_do_not_overflow(device, case):
    [ours] = [candidate for candidate in case.candidates(device, torch.float16) if candidate.ours]
    assert_matches_reference(case, with_distant_rows(case, ours), torch.float16, device.type)


def test_no_tokens_is_no_error(device):
    case = Mrope(4, 2, tokens=0)
    for candidate in case.candidates(device, torch.float16):
        assert_matches_reference(case, candidate, torch.float16, device.type)
