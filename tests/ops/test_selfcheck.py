"""Deliberately wrong candidates must be dropped, on every rank."""

import logging
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.observers import Observer
from vllm_ascend_vit import mrope
from vllm_ascend_vit.devices import DEVICES
from vllm_ascend_vit.devices.base import Candidate, Lengths, MropeSpec, TowerSpec
from vllm_ascend_vit.devices.cpu import Cpu
from vllm_ascend_vit.devices.gpu import Cuda
from vllm_ascend_vit.hosts.vllm.flash import loaded_flash
from vllm_ascend_vit.models import BUILT_IN_SHAPES
from vllm_ascend_vit.ops import reference, selfcheck
from vllm_ascend_vit.ops.selfcheck import select
from vllm_ascend_vit.tower.kernels import TowerKernels, attention_obstacle

CPU = torch.device("cpu")
TOWER = TowerSpec(torch.bfloat16, 4, 72)
SHAPE = replace(BUILT_IN_SHAPES["qwen3-vl-8b"][0], head_size=8)
MROPE = MropeSpec(torch.bfloat16, torch.bfloat16, 4, 2, 128, 128, (24, 20, 20), True, True, True)


@contextmanager
def offering(*candidates, accelerator=False):
    class Offering(Cpu):
        needs_fused_attention = accelerator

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


def first_keys_only(q, k, v, lengths, scale, out):
    if len(lengths.keys) == 1:
        k, v, lengths = k[:256], v[:256], Lengths(lengths.queries, (len(k[:256]),))
    reference.attention(q, k, v, lengths, scale, out)


def unsupported(*_):
    raise RuntimeError("head size 72\nis not supported")


WRONG = {
    "attention crosses frames": ("attention", across_frames, "is off by"),
    "attention scales by the padded size": ("attention", padded_scale, "is off by"),
    "attention is wrong on long frames": ("attention", first_keys_only, "is off by"),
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


@contextmanager
def own_clock():
    """Gives a function that makes an op take the given seconds, on a clock that only such ops move."""
    now = [0.0]

    def taking(op, seconds, decode_seconds=None):
        def run(*arguments):
            decoding = decode_seconds and len(arguments[1]) <= selfcheck.DECODE_ROWS
            now.append(now[-1] + (decode_seconds if decoding else seconds))
            return op(*arguments)

        return run

    with patch.object(selfcheck, "perf_counter", lambda: now[-1]):
        yield taking


@pytest.fixture
def taking():
    with own_clock() as taking:
        yield taking


def choose_with_one_slow_rank(group):
    gelu, seconds = reference.gelu, 3 if group.rank() == 1 else 1
    with (
        own_clock() as taking,
        patch.object(reference, "gelu", taking(gelu, 9)),
        offering(Candidate("uneven", taking(gelu, seconds)), Candidate("steady", taking(gelu, 2))),
    ):
        return select("gelu", TOWER, CPU, group).chosen.name


def test_a_candidate_is_as_slow_as_its_slowest_rank(groups):
    assert groups.run(3, choose_with_one_slow_rank) == ["steady"] * 3


@pytest.mark.parametrize(("our_seconds", "chosen"), [(0.9, "vendor"), (0.8, "triton")])
def test_ours_must_be_a_fifth_faster(monkeypatch, taking, our_seconds, chosen):
    gelu = reference.gelu
    monkeypatch.setattr(reference, "gelu", taking(gelu, 2))
    with offering(Candidate("triton", taking(gelu, our_seconds), ours=True), Candidate("vendor", taking(gelu, 1))):
        assert select("gelu", TOWER, CPU, None).chosen.name == chosen


@pytest.mark.parametrize(("our_decode_seconds", "chosen"), [(1.2, "vendor"), (1, "triton")])
def test_an_mrope_that_is_slower_at_decode_does_not_win_on_prefill(monkeypatch, taking, our_decode_seconds, chosen):
    plain = reference.mrope
    monkeypatch.setattr(reference, "mrope", taking(plain, 200, 8))
    ours = Candidate("triton", taking(plain, 10, our_decode_seconds), ours=True)
    with offering(ours, Candidate("vendor", taking(plain, 100, 1))):
        assert select("mrope", MROPE, CPU, None).chosen.name == chosen


@pytest.mark.parametrize(("accelerator", "chosen"), [(True, "vendor"), (False, "reference")])
def test_on_an_accelerator_attention_frame_by_frame_never_wins_on_time(taking, accelerator, chosen):
    with offering(Candidate("vendor", taking(reference.attention, 1)), accelerator=accelerator):
        assert select("attention", TOWER, CPU, None).chosen.name == chosen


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


def test_mrope_pinned_to_stock_is_no_pin_for_the_op(set_settings):
    set_settings(KERNELS="mrope=stock")
    assert [outcome.name for outcome in select("mrope", MROPE, CPU, None).outcomes] == ["reference", "cpp"]


def choose_attention_that_refuses(group, refused_heads):
    def run(query, *rest):
        assert query.shape[1] != refused_heads
        reference.attention(query, *rest)

    with offering(Candidate("vendor", run), accelerator=True):
        return TowerKernels.choose(replace(SHAPE, activation="gelu"), torch.float32, CPU, group)["attention"].name


@pytest.mark.parametrize(
    ("ranks", "refused_heads", "chosen"), [(2, 8, "reference"), (3, 1, "reference"), (2, 1, "vendor")]
)
def test_attention_is_tried_with_the_heads_that_a_rank_will_hold(groups, ranks, refused_heads, chosen):
    assert groups.run(ranks, choose_attention_that_refuses, refused_heads) == [chosen] * ranks


class TaskQueue(TorchDispatchMode):
    """As torch_npu's: once a kernel has failed and the error has been raised, ops are skipped without a word."""

    ended = False

    def failing_kernel(self, *_):
        self.ended = True
        raise RuntimeError("The Inner error is reported as above")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        skipped = self.ended and torch.is_tensor(result) and result.is_floating_point()
        return torch.zeros_like(result) if skipped else result


def error_when_rank_1_fails(group, fault):
    queue, spec = TaskQueue(), TOWER
    first = queue.failing_kernel if (group.rank(), fault) == (1, "device") else reference.gelu
    if (group.rank(), fault) == (1, "inputs"):
        spec = replace(TOWER, heads=-1)
    with offering(Candidate("guilty", first), Candidate("next", reference.gelu)), queue:
        try:
            select("gelu", spec, CPU, group)
        except RuntimeError as error:
            return str(error)


@pytest.mark.parametrize(
    ("fault", "cause"), [("device", "guilty raised RuntimeError: The Inner"), ("inputs", "it raised")]
)
def test_what_stops_the_self_check_on_one_rank_is_raised_on_all(groups, fault, cause):
    [message] = set(groups.run(3, error_when_rank_1_fails, fault))
    assert message.startswith(f"the self-check of gelu stopped on rank 1: {cause}")


def test_an_error_while_listing_drops_only_those_candidates(monkeypatch):
    host = SimpleNamespace(flash_attn_varlen_func=None, get_flash_attn_version=lambda: 2)  # it takes no head size
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.fa_utils", host)
    monkeypatch.setattr(Cuda, "host_flash", staticmethod(loaded_flash))
    offered = {one.name: type(one.missing) for one in Cuda().candidates("attention", TOWER)}
    assert offered == {"flash_attn_varlen_func": TypeError, "flash_attention_forward": type(None)}


def test_a_device_that_cannot_list_anything_keeps_the_reference(monkeypatch, set_settings, caplog):
    monkeypatch.setattr(Cpu, "tower_candidates", unsupported)
    monkeypatch.setattr(Cpu, "needs_fused_attention", True)
    assert select("gelu", TOWER, CPU, None).chosen.name == "reference"
    assert "dropped gelu=cpu: it raised RuntimeError: head size 72" in caplog.text
    assert "head size 72" in attention_obstacle(SHAPE, torch.float32, CPU)
    set_settings(KERNELS="gelu=cpp")
    with pytest.raises(ValueError, match="pins gelu=cpp, but cpu raised RuntimeError: head size 72"):
        select("gelu", TOWER, CPU, None)


@pytest.mark.parametrize(
    ("accelerator", "attention", "pin", "before", "after"),
    [
        (False, None, "", False, False),
        (True, None, "", True, True),
        (True, None, "attention=reference", False, False),
        (True, across_frames, "", False, True),
        (True, reference.attention, "", False, False),
    ],
)
def test_a_server_keeps_its_tower_without_a_fused_attention(set_settings, accelerator, attention, pin, before, after):
    set_settings(KERNELS=pin)
    with offering(*[Candidate("vendor", attention)] * bool(attention), accelerator=accelerator):
        with Observer() as observer:
            assert bool(attention_obstacle(SHAPE, torch.float32, CPU)) == before
        assert not observer.ops
        assert bool(TowerKernels.choose(SHAPE, torch.float32, CPU, None).obstacle(CPU)) == after


def test_the_cpp_library_need_not_load():
    program = """if True:
        import sys, torch
        sys.modules["vllm_ascend_vit._C"] = None
        from vllm_ascend_vit.devices import DEVICES, base
        from vllm_ascend_vit.ops.selfcheck import select
        import vllm_ascend_vit.ops.mrope, vllm_ascend_vit.tower.runner
        spec, cpu = base.TowerSpec(torch.bfloat16, 2, 8), DEVICES["cpu"]
        print(*(one.name for one in DEVICES["cuda"].candidates("attention", spec)))
        print(select("gelu", spec, torch.device("cpu"), None).chosen.name, cpu.name(), cpu.emulates(spec.dtype))
    """
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert ran.stdout.startswith("flash_attention_forward\nreference ")
    assert "dropped gelu=cpp: it raised ModuleNotFoundError" in ran.stderr
