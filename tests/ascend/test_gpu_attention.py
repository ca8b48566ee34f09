"""CUDA's attention candidate, through torch's real schema with a CPU function behind it."""

import pytest
import torch

from tests.ascend.cases import VENDOR_CASES, Attention, assert_matches_reference
from tests.ascend.stand_in import varlen_attention
from vllm_ascend_vit.devices import gpu

CASES = {name: case for name, case in VENDOR_CASES.items() if isinstance(case, Attention)}
MAX_FRAMES = 1000  # lowered, so that a small case needs several calls


def flash_attention(query, key, value, query_offsets, key_offsets, max_query, max_key, dropout, causal, _, *, scale):
    assert query_offsets.dtype == key_offsets.dtype == torch.int32 and len(query_offsets) - 1 <= MAX_FRAMES
    assert max_query >= query_offsets.diff().max() and max_key >= key_offsets.diff().max()
    assert not dropout and not causal
    out = varlen_attention(query, key, value, query_offsets.tolist(), key_offsets.tolist(), scale)
    return out, *torch.empty(4, 0)


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(gpu, "MAX_FRAMES", MAX_FRAMES)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_attention, "CPU")
        yield gpu.Cuda()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_the_reference(cuda, case):
    [candidate] = case.candidates(cuda, torch.bfloat16)
    assert_matches_reference(case, candidate, torch.bfloat16)


def test_not_offered_outside_its_limits(cuda):
    assert not Attention(16, 72, (4,), (4,)).candidates(cuda, torch.float32)
    assert not Attention(16, 36, (4,), (4,)).candidates(cuda, torch.bfloat16)
