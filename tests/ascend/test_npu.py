"""What the NPU offers, and what it holds back."""

from dataclasses import replace

import pytest
import torch

from tests.ascend.cases import ASR, QWEN2_5, QWEN3_5, AddRmsNorm, Attention, Mrope, RotaryPack
from tests.ascend.stand_in import StandInNpu
from vllm_ascend_vit.devices import DEVICES
from vllm_ascend_vit.devices.npu import Npu
from vllm_ascend_vit.models import BUILT_IN_SHAPES
from vllm_ascend_vit.ops.selfcheck import select
from vllm_ascend_vit.tower.kernels import TowerKernels, attention_obstacle, tower_spec

INFER, FUSION = "npu_fused_infer_attention_score", "npu_fusion_attention"
ATTENTION = Attention(16, 72, (4,), (4,))
SHAPE, CPU = BUILT_IN_SHAPES["qwen3-vl-8b"][0], torch.device("cpu")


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
    ("chip", "profile", "is_its_own"),
    [
        ("Ascend910B1", "910b", True),
        ("Ascend910B4-1", "910b", True),
        ("Ascend910_9391", "910c", True),
        ("Ascend950DT_9582", "910c", False),
        ("Ascend910B", "910c", False),
    ],
)
def test_profile_follows_the_chip(monkeypatch, caplog, chip, profile, is_its_own):
    monkeypatch.setattr("torch_npu.npu.get_device_name", lambda: chip)
    assert Npu().profile_name() == profile
    assert ("plan --calibrate" in caplog.text) != is_its_own


def test_a_310p_is_offered_nothing_and_keeps_the_stock_tower(monkeypatch):
    chip = StandInNpu("Ascend310P3")
    for case in (ATTENTION, RotaryPack(16, 72), AddRmsNorm(16, 80), Mrope(32, 8)):
        assert not case.candidates(chip, torch.float16)
    monkeypatch.setitem(DEVICES, "cpu", chip)
    assert "no fused attention" in attention_obstacle(SHAPE, torch.float16, CPU)


@pytest.mark.parametrize(("refused", "chosen"), [([INFER], FUSION), ([INFER, FUSION], "reference")])
def test_an_unknown_chip_uses_only_what_passes(monkeypatch, refused, chosen):
    def refuse(*_, **__):
        raise RuntimeError("not for this chip")

    monkeypatch.setitem(DEVICES, "cpu", StandInNpu("Ascend960"))
    for name in refused:
        monkeypatch.setattr(torch.ops.npu, name, refuse)
    kernels = TowerKernels(attention=select("attention", tower_spec(SHAPE, torch.float16), CPU, None).chosen)
    assert kernels["attention"].name == chosen
    assert bool(kernels.obstacle(CPU)) == (chosen == "reference")


def test_a_driver_that_counts_no_cores_costs_only_our_kernels(monkeypatch):
    npu = StandInNpu()
    monkeypatch.setattr(npu, "launcher", lambda: object().vector_core_num)
    offered = RotaryPack(16, 72).candidates(npu, torch.bfloat16)
    assert [(one.name, bool(one.missing)) for one in offered] == [("npu_rotary_mul", False), ("triton", True)]


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype)


def infer(x=None, ends=(2, 6)):
    x = ones(6, 2, 128) if x is None else x
    lengths = {"actual_seq_lengths": ends, "actual_seq_lengths_kv": ends}
    heads = {"num_heads": 2, "num_key_value_heads": 2}
    torch.ops.npu.npu_fused_infer_attention_score(x, x, x, **lengths, **heads, input_layout="TND", block_size=128)


def fusion(x=None, frames=2):
    x = ones(frames, 1, 72) if x is None else x
    ends = list(range(1, frames + 1))
    torch.ops.npu.npu_fusion_attention(x, x, x, 1, "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends)


def rotary_mul(size=72, cos=1):
    torch.ops.npu.npu_rotary_mul(ones(1, 2, 2, size), cos * ones(1, 2, 1, size), ones(1, 2, 1, size))


def mrope(position=0, sections=(24, 20, 20)):
    inputs = torch.full((3, 2), position), ones(2, 128), ones(2, 128), ones(4, 2 * sum(sections))
    torch.ops.npu.npu_mrope(*inputs, 128, mrope_section=sections)


def rms_norm(x=None):
    torch.ops.npu.npu_rms_norm(ones(2, 8) if x is None else x, ones(8))


@pytest.mark.parametrize(
    ("call", "change"),
    [
        (infer, {"x": ones(6, 2, 72)}),
        (infer, {"x": ones(6, 2, 128, dtype=torch.float32)}),
        (infer, {"x": ones(6, 3, 2, 128)[:, 0]}),
        (infer, {"ends": (2, 4)}),
        (fusion, {"frames": 1025}),
        (fusion, {"x": ones(2, 1, 776)}),
        (fusion, {"x": ones(2, 1, 72, dtype=torch.float64)}),
        (rotary_mul, {"size": 896}),
        (rotary_mul, {"cos": 2}),
        (mrope, {"position": 4}),
        (mrope, {"position": 0.0}),
        (mrope, {"sections": (11, 11, 10)}),
        (rms_norm, {"x": ones(8)}),
        (rms_norm, {"x": ones(2, 8, dtype=torch.float32)}),
    ],
)
def test_the_stand_ins_refuse_what_the_documentation_does(call, change):
    StandInNpu()
    call()
    with pytest.raises(AssertionError):
        call(**change)
