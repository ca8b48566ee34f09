"""triton-ascend lowers every kernel, and what it makes of them computes the right thing."""

import pytest
import torch

from tests.ascend.cases import THREE_ROW_CASES, TRITON_CASES, assert_matches_reference, with_distant_rows
from tests.ascend.compilers import launch_of, lower_for_ascend
from tests.ascend.lowered import LoweredLauncher
from vllm_ascend_vit.devices.npu import TILE_ELEMENTS
from vllm_ascend_vit.devices.triton import triton_candidates


@pytest.mark.parametrize("case", TRITON_CASES.values(), ids=TRITON_CASES)
def test_lowered_kernel_matches_the_reference_in_bf16(case):
    [candidate] = triton_candidates(case.op, LoweredLauncher(TILE_ELEMENTS, programs=2))
    assert_matches_reference(case, candidate, torch.bfloat16)


@pytest.mark.parametrize("case", TRITON_CASES.values(), ids=TRITON_CASES)
def test_tiles_move_as_blocks(case):
    """An access that triton-ascend can't analyse still works, but as a loop over single elements."""
    ir = lower_for_ascend(launch_of(case, torch.bfloat16, TILE_ELEMENTS))
    assert ir.count("memref.load") == (3 if case.op == "mrope" else 0)  # a token's positions
    assert "memref.store" not in ir
    assert "tensor.extract " not in ir


@pytest.mark.parametrize("case", THREE_ROW_CASES.values(), ids=THREE_ROW_CASES)
def test_lowered_offsets_do_not_overflow(case):
    [candidate] = triton_candidates(case.op, LoweredLauncher(TILE_ELEMENTS, programs=2))
    assert_matches_reference(case, with_distant_rows(case, candidate), torch.bfloat16)
