"""Our plugin in one process with the real vllm-ascend, whose own towers and mrope are the yardstick."""

import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib.metadata import version
from inspect import signature
from itertools import product
from multiprocessing import get_context
from typing import NamedTuple

import pytest
import torch

from tests.ascend.cases import TRITON_CASES, Memory, assert_matches_reference
from tests.ascend.counter import count_block
from tests.ascend.worker import engine_config, load_model, run_peer, small_checkpoint, start_process
from tests.support.checkpoints import random_checkpoint
from tests.support.family_towers import TOWERS, tower_inputs
from tests.support.observers import Observer
from tests.support.towers import pixels_for, relative_error, stock_embeddings
from tests.support.videos import moving_pictures
from vllm_ascend_vit.devices import DEVICES
from vllm_ascend_vit.devices.base import MropeSpec
from vllm_ascend_vit.devices.npu.mrope import VLLM_ASCEND_OP
from vllm_ascend_vit.hosts.transformers.checkpoint import load_tower
from vllm_ascend_vit.settings import settings

LARGE_BLOCKS = {"depth": 2, "num_heads": 16, "hidden_size": 1152, "intermediate_size": 4304}
GRIDS = [[1, 6, 10], [2, 4, 2]]
FP16_ERROR = 2e-3
HAS_SUBCLASSES = version("vllm-ascend").startswith("0.35.")


class Start(NamedTuple):
    ours_first: bool
    attention: str
    most_bytes: float
    """Of vllm-ascend's."""


STARTS = {
    "ours-first-padded": Start(True, "npu_fused_infer_attention_score", 0.73),
    "ours-last-unpadded": Start(False, "npu_fusion_attention", 0.66),
}
# Building a model takes seconds, and of the other families only the class that we extend depends on the start.
at_one_start = pytest.mark.parametrize("start", [STARTS["ours-first-padded"]], ids=["ours-first-padded"], indirect=True)
model = peer_run = model_of = None  # in the worker


def pin_kernels(start, rotary_pack):
    norms = "add_layer_norm=npu_add_layer_norm,add_rms_norm=npu_add_rms_norm"
    pins = f"attention={start.attention},rotary_pack={rotary_pack},{norms},gelu=npu_gelu,mrope=triton"
    os.environ["VLLM_ASCEND_VIT_KERNELS"] = pins
    settings.cache_clear()


def served_model(checkpoint):
    loaded = load_model(engine_config(checkpoint, "--dtype=float16", "--enforce-eager"))
    loaded.takeover.settle()
    assert {outcome.ours for outcome in loaded.takeover.outcomes.values()} == {True}, loaded.takeover.outcomes
    return loaded


def start_worker(checkpoint, start):
    global model, peer_run, model_of
    pin_kernels(start, rotary_pack="triton")
    start_process(start.ours_first)
    peer_run = run_peer(load_tower(checkpoint, torch.float16, torch.device("cpu")), pixels_for(GRIDS), GRIDS)
    model_of = cache(served_model)
    model = model_of(checkpoint)
    pin_kernels(start, rotary_pack="npu_rotary_mul")  # for the other families: an interpreted self-check is slow


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("model"), vision=LARGE_BLOCKS | {"deepstack_visual_indexes": [1]})


@pytest.fixture(scope="module")
def checkpoint_of(tmp_path_factory):
    return cache(lambda family: small_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module", params=STARTS.values(), ids=STARTS)
def start(request):
    return request.param


@pytest.fixture(scope="module")
def in_worker(checkpoint, start):
    with ProcessPoolExecutor(1, get_context("spawn")) as worker:
        worker.submit(start_worker, checkpoint, start).result()
        yield lambda *call: worker.submit(*call).result()


def run_both_towers():
    visual, pixels = model.visual, pixels_for(GRIDS)
    with count_block(visual) as our_count:
        ours = visual(pixels, grid_thw=GRIDS)
    with count_block(visual) as their_count:
        theirs = type(visual).forward(visual, pixels, GRIDS)
    return relative_error(ours, theirs), our_count, their_count


@pytest.fixture(scope="module")
def towers(in_worker):
    return in_worker(run_both_towers)


def test_our_tower_runs_and_matches_theirs(towers):
    error, ours, theirs = towers
    assert "rotary_pack_kernel" in ours.launches
    assert "npu::npu_rotary_mul" in theirs.launches
    assert error < FP16_ERROR


def test_a_block_never_waits_for_the_device(towers):
    _, ours, theirs = towers
    assert not ours.readbacks
    assert "cpu" in theirs.readbacks


def test_a_block_makes_fewer_passes_over_memory(towers, start):
    _, ours, theirs = towers
    print(f"launches: {len(ours.launches)} against {len(theirs.launches)}; bytes: {ours.bytes / theirs.bytes:.1%}")
    assert len(ours.launches) == 5, ours.launches
    assert len(theirs.launches) >= 2 * len(ours.launches)
    assert ours.bytes <= start.most_bytes * theirs.bytes


def run_both_towers_of(checkpoint, tower):
    module = getattr(model_of(checkpoint), tower.attribute)
    if tower.attribute == "visual":
        values, sizes = tower_inputs(tower, [[1, 10, 10], [2, 2, 4]])
        inputs = values.half(), sizes.tolist() if tower.family == "qwen2_5_vl" else sizes
    else:
        values, sizes = tower_inputs(tower, [830, 57])
        inputs = values.half(), sizes, torch.tensor([8 * 13 + 4, 8])
    with Observer() as observer:
        ours = module(*inputs)
    return relative_error(ours, type(module).forward(module, *inputs)), set(observer.ops)


@at_one_start
@pytest.mark.parametrize("name", ["Qwen3.5 0.8B", "Qwen2.5-VL", "Omni vision", "Omni audio"])
def test_the_other_families_towers_run_and_match_theirs(in_worker, checkpoint_of, name):
    error, ops = in_worker(run_both_towers_of, checkpoint_of(TOWERS[name].family), TOWERS[name])
    assert f"npu::npu_add_{'rms' if name == 'Qwen2.5-VL' else 'layer'}_norm" in ops
    assert error < FP16_ERROR


def run_compact_patches(checkpoint):
    from tests.soak.engine import compact_beside_full

    return compact_beside_full(model_of(checkpoint))


def start_front_end(checkpoint):
    from vllm.renderers import renderer_from_config

    from tests.preprocessing.support import is_compact, render

    renderer = renderer_from_config(engine_config(checkpoint, "--dtype=float16", "--enforce-eager"))
    return is_compact(render(renderer, {"image": [next(moving_pictures(1))]}))


@at_one_start
def test_the_front_end_sends_compact_patches_and_the_worker_takes_them(in_worker, checkpoint):
    assert in_worker(start_front_end, checkpoint)
    (got, ran), (wanted, ran_in_full) = in_worker(run_compact_patches, checkpoint)
    assert relative_error(got, wanted) < FP16_ERROR
    assert (ran, ran_in_full) == (24, 48)


@at_one_start
def test_their_own_processor_stays_in_charge(in_worker, checkpoint_of):
    assert in_worker(start_front_end, checkpoint_of("qwen3_5")) != HAS_SUBCLASSES


def packages_of_the_registered_class(architecture):
    """Those of the class and of its base."""
    from vllm.model_executor.models.registry import ModelRegistry

    return [kind.__module__.split(".")[0] for kind in ModelRegistry.models[architecture].load_model_cls().__mro__[:2]]


@pytest.mark.parametrize("name", ["Qwen3_5", "Qwen3_5Moe", *["Qwen4Exp", "Qwen4Moe"] * HAS_SUBCLASSES])
def test_we_extend_their_class_where_they_have_one(in_worker, name):
    packages = in_worker(packages_of_the_registered_class, f"{name}ForConditionalGeneration")
    assert packages == ["vllm_ascend_vit", "vllm_ascend" if HAS_SUBCLASSES else "vllm"]


def run_both_attention_layers(checkpoint):
    layer = model_of(checkpoint).language_model.model.layers[-1].self_attn
    rotated, outputs, ops = [], [], []
    layer.attn.forward = lambda *qkv: rotated.append(torch.cat(qkv, dim=1)) or qkv[0]  # it has no KV cache here
    inputs = {"positions": torch.randint(500, (3, 9)), "hidden_states": torch.randn(9, layer.hidden_size).half()}
    [stock] = type(layer).__bases__
    into = ["output"] if "output" in signature(stock.forward).parameters else []
    for forward in (type(layer).forward, stock.forward):
        buffers = {name: torch.zeros_like(inputs["hidden_states"]) for name in into}
        with Observer() as observer:
            returned = forward(layer, **inputs, **buffers)
        outputs.append(buffers.get("output", returned))
        ops.append({op for op in observer.ops if "mrope" in op})
    return max(relative_error(*rotated), relative_error(*outputs)), *ops


def assert_our_mrope_runs_and_matches(in_worker, checkpoint, their_op):
    error, ours, theirs = in_worker(run_both_attention_layers, checkpoint)
    assert ours == {"vllm_ascend_vit::mrope"}
    assert theirs == {their_op}
    assert error < FP16_ERROR


def test_our_mrope_runs_and_matches_theirs(in_worker, checkpoint):
    assert_our_mrope_runs_and_matches(in_worker, checkpoint, f"vllm::{VLLM_ASCEND_OP}")


@at_one_start
@pytest.mark.parametrize("family", ["qwen3_5", "qwen2_5_vl", "qwen3_omni_moe"])
def test_the_other_families_mrope_runs_and_matches_theirs(in_worker, checkpoint_of, family):
    their_op = "npu::npu_mrope" if family == "qwen2_5_vl" else f"vllm::{VLLM_ASCEND_OP}"
    assert_our_mrope_runs_and_matches(in_worker, checkpoint_of(family), their_op)


def check_their_mrope_as_a_candidate():
    for name in ("mrope-qwen3", "mrope-qwen3-235b-in-place", "mrope-qwen3-text-thousands", "mrope-qwen3.5"):
        case = TRITON_CASES[name]
        candidates = {candidate.name: candidate for candidate in case.candidates(DEVICES["cpu"], torch.float16)}
        assert_matches_reference(case, candidates[VLLM_ASCEND_OP], torch.float16)


def test_their_mrope_is_a_candidate(in_worker):
    in_worker(check_their_mrope_as_a_candidate)


def ops_of_their_mrope_as_a_candidate(name):
    case = TRITON_CASES[name]
    [theirs] = [one for one in case.candidates(DEVICES["cpu"], torch.float16) if one.name == VLLM_ASCEND_OP]
    arguments = case.arguments(Memory(torch.float16, "cpu"))
    with Observer() as observer:
        theirs.run(*arguments)
    return set(observer.ops)


@pytest.mark.parametrize("name", ["mrope-qwen3", "mrope-qwen3.5"])
def test_their_mrope_reads_the_projection_where_it_lies(in_worker, name):
    ops = in_worker(ops_of_their_mrope_as_a_candidate, name)
    assert f"vllm::{VLLM_ASCEND_OP}" in ops
    assert "aten::cat" not in ops


def norms_that_their_mrope_is_offered_for():
    layout = (torch.float16, torch.float16, 4, 2, 128, 128, (24, 20, 20), True)
    return [
        normed
        for normed in product((False, True), repeat=2)
        if VLLM_ASCEND_OP in {one.name for one in DEVICES["cpu"].mrope_candidates(MropeSpec(*layout, *normed))}
    ]


def test_their_mrope_is_offered_only_with_both_norm_weights(in_worker):
    assert in_worker(norms_that_their_mrope_is_offered_for) == [(True, True)]


def what_the_peer_did():
    return peer_run


def test_bench_times_their_ops_as_vllm(in_worker, checkpoint):
    embeddings, ops = in_worker(what_the_peer_did)
    assert {"npu::npu_rotary_mul", "npu::npu_fused_infer_attention_score"} <= ops
    assert relative_error(embeddings, stock_embeddings(checkpoint, GRIDS)) < FP16_ERROR
