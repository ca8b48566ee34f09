"""Deliberately wrong candidates must be dropped, on every rank."""

import logging
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

from vllm_ascend_vit import mrope
from vllm_ascend_vit.devices import DEVICES
from vllm_ascend_vit.devices.base import Candidate, Lengths, MropeSpec, TowerSpec
from vllm_ascend_vit.devices.cpu import Cpu
from vllm_ascend_vit.ops import reference, selfcheck
from vllm_ascend_vit.ops.selfcheck import select

CPU = torch.device("cpu")
TOWER = TowerSpec(torch.bfloat16, 4, 72)
MROPE = MropeSpec(torch.bfloat16, torch.bfloat16, 4, 2, 128, 128, (24, 20, 20), True, True, True)


@contextmanager
def offering(*candidates):
    class Offering(Cpu):
        def tower_candidates(self, *_):
            return list(candidates)

        mrope_candidates = tower_candidates

    usual, DEVICES["cpu"] = DEVICES["cpu"], Offering()
    try:
        yield
    finally:
        DEVICES["cpu"] = usual


def across_frames(q, k, v, lengths, scale, out):
    reference.attention(q, k, v, Lengths((len(q),), (len(k),)), scale, out)


def padded_scale(q, k, v, lengths, scale, out):
    reference.attention(q, k, v, lengths, 128**-0.5, out)


def unsupported(*_):
    raise RuntimeError("head size 72\nis not supported")


WRONG = {
    "attention crosses frames": ("attention", across_frames, "is off by"),
    "attention scales by the padded size": ("attention", padded_scale, "is off by"),
    "attention writes nothing": ("attention", lambda *_: None, "is off by inf"),
    "attention raises": ("attention", unsupported, "raised RuntimeError: head size 72 is not supported"),
    "rotary turns backwards": ("rotary_pack", lambda x, t, out: reference.rotary_pack(x, t.roll(36, 1), out), "is off"),
    "norm returns the old residual": (
        "add_layer_norm",
        lambda r, *x: (reference.add_layer_norm(r.clone(), *x)[0], r),
        "is off",
    ),
    "gelu is the sigmoid form": ("gelu", lambda x: x * F.sigmoid(1.702 * x), "is off by"),
    "mrope reads only the time row": (
        "mrope",
        lambda p, *x: reference.mrope(p.reshape(-1, p.shape[-1])[0], *x),
        "is off",
    ),
    "mrope ignores the weight offset": ("mrope", lambda *x: reference.mrope(*x[:9], 0.0, *x[10:]), "is off by"),
}


@pytest.mark.parametrize(("op", "run", "reason"), WRONG.values(), ids=WRONG)
def test_a_wrong_candidate_is_dropped_with_its_reason(caplog, op, run, reason):
    with offering(Candidate("vendor", run)), caplog.at_level(logging.WARNING):
        assert select(op, MROPE if op == "mrope" else TOWER, CPU, None).chosen.name == "reference"
    assert f"dropped {op}=vendor: it {reason}" in caplog.text


def choose_with_rank_1(group, fault):
    faults = {"wrong": [Candidate("vendor", across_frames)], "raises": [Candidate("vendor", unsupported)], "absent": []}
    with offering(*(faults[fault] if group.rank() == 1 else [Candidate("vendor", reference.attention)])):
        selection = select("attention", TOWER, CPU, group)
    return selection.chosen.name, selection.outcomes[1].failure


@pytest.mark.parametrize("fault", ["wrong", "raises", "absent"])
def test_a_fault_on_one_rank_drops_the_candidate_on_all(groups, fault):
    for name, failure in groups.run(3, choose_with_rank_1, fault):
        assert name == "reference"
        assert failure.endswith("on rank 1")


@pytest.mark.parametrize(("our_seconds", "chosen"), [(0.9, "vendor"), (0.8, "triton")])
def test_ours_must_be_a_fifth_faster(monkeypatch, our_seconds, chosen):
    """On a clock that only the candidates move."""
    now = [0.0]
    gelu = reference.gelu

    def taking(seconds):
        return lambda x: now.append(now[-1] + seconds) or gelu(x)

    monkeypatch.setattr(selfcheck, "perf_counter", lambda: now[-1])
    monkeypatch.setattr(reference, "gelu", taking(2))
    with offering(Candidate("triton", taking(our_seconds), ours=True), Candidate("vendor", taking(1))):
        assert select("gelu", TOWER, CPU, None).chosen.name == chosen


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("op", ["attention", "rotary_pack", "add_layer_norm", "add_rms_norm", "gelu", "mrope"])
def test_this_machines_candidates_all_pass(op, dtype):
    qwen35 = MropeSpec(dtype, dtype, 4, 2, 256, 64, (11, 11, 10), True, True, True)
    outcomes = select(op, qwen35 if op == "mrope" else TowerSpec(dtype, 16, 72), CPU, None).outcomes
    assert [outcome.failure for outcome in outcomes] == [None] * len(outcomes)


def test_a_pin_is_obeyed_but_still_checked(set_settings):
    set_settings(KERNELS="attention=vendor")
    with offering(Candidate("vendor", reference.attention)):
        assert select("attention", TOWER, CPU, None).chosen.name == "vendor"
    with offering(Candidate("vendor", across_frames)), pytest.raises(ValueError, match="but vendor is off by"):
        select("attention", TOWER, CPU, None)
    with offering(), pytest.raises(ValueError, match="pins attention=vendor, but the candidates here are reference"):
        select("attention", TOWER, CPU, None)


@pytest.mark.parametrize("given", ["q_norm_weight", "k_norm_weight"])
def test_mrope_is_tried_with_the_norm_weights_that_it_will_get(monkeypatch, caplog, given):
    def needs_both(*arguments):
        return reference.mrope(*arguments[:7], arguments[7].clone(), arguments[8].clone(), *arguments[9:])

    monkeypatch.setattr("vllm_ascend_vit.ops.mrope._kernels", {})
    arguments = (torch.arange(2), torch.randn(2, 16), torch.randn(2, 8), torch.randn(2, 8), 8, [2, 1, 1], True)
    with offering(Candidate("vendor", needs_both)):
        mrope(*arguments, q_norm_weight=torch.ones(8), k_norm_weight=torch.ones(8))
        assert "dropped" not in caplog.text
        mrope(*arguments, **{given: torch.ones(8)})
    assert "dropped mrope=vendor: it raised AttributeError" in caplog.text
