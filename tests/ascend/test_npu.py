"""What the NPU offers, and what it holds back."""

from dataclasses import replace

import pytest
import torch

from tests.ascend.cases import ASR, QWEN2_5, QWEN3_5, AddRmsNorm, Attention, Mrope, RotaryPack
from tests.ascend.stand_in import StandInNpu
from vllm_ascend_vit.devices.npu import Npu

INFER, FUSION = "npu_fused_infer_attention_score", "npu_fusion_attention"
ATTENTION = Attention(16, 72, (4,), (4,))


@pytest.mark.parametrize(
    ("case", "dtype", "padded_head_sizes"),
    [
        (ATTENTION, torch.bfloat16, {INFER: 128, FUSION: 72}),
        (ATTENTION, torch.float32, {FUSION: 72}),
        (replace(ATTENTION, size=64), torch.bfloat16, {INFER: 64, FUSION: 64}),
        (replace(ATTENTION, size=80), torch.bfloat16, {INFER: 128, FUSION: 80}),
        (replace(ATTENTION, size=256), torch.bfloat16, {FUSION: 256}),
        (replace(ATTENTION, size=1024), torch.bfloat16, {}),
        (RotaryPack(16, 72), torch.bfloat16, {"npu_rotary_mul": None, "triton": None}),
        (RotaryPack(500, 72), torch.bfloat16, {"triton": None}),
        (AddRmsNorm(16, 80), torch.bfloat16, {"npu_add_rms_norm": None, "triton": None}),
        (Mrope(16, 8, **ASR), torch.bfloat16, {"npu_mrope": None, "triton": None}),
        (Mrope(16, 8, size=80, **ASR), torch.bfloat16, {"triton": None}),
        (Mrope(32, 8), torch.bfloat16, {"npu_mrope": None, "triton": None}),
        (Mrope(28, 4, **QWEN2_5), torch.bfloat16, {"npu_mrope": None, "triton": None}),
        (Mrope(24, 4, **QWEN3_5), torch.bfloat16, {"triton": None}),
        (Mrope(32, 8, fp32_table=True), torch.bfloat16, {"triton": None}),
    ],
)
def test_candidates_are_offered_within_their_limits(case, dtype, padded_head_sizes):
    offered = case.candidates(StandInNpu(), dtype)
    assert {candidate.name: candidate.padded_head_size for candidate in offered} == padded_head_sizes


@pytest.mark.parametrize(
    ("chip", "profile"), [("Ascend910B1", "910b"), ("Ascend910B4", "910b"), ("Ascend910_9391", "910c")]
)
def test_profile_follows_the_chip(monkeypatch, chip, profile):
    monkeypatch.setattr("torch_npu.npu.get_device_name", lambda: chip)
    assert Npu().profile_name() == profile
