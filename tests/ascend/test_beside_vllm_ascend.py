"""Our plugin in one process with the real vllm-ascend, whose own tower and mrope are the yardstick."""

import os
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from typing import NamedTuple

import pytest
import torch

from tests.ascend.cases import TRITON_CASES, assert_matches_reference
from tests.ascend.counter import count_block
from tests.ascend.worker import build_model, run_peer, start_process
from tests.support.checkpoints import random_checkpoint
from tests.support.observers import Observer
from tests.support.towers import pixels_for, relative_error, stock_embeddings
from vllm_ascend_vit.devices import DEVICES
from vllm_ascend_vit.devices.base import MropeSpec
from vllm_ascend_vit.devices.npu.mrope import VLLM_ASCEND_OP
from vllm_ascend_vit.hosts.transformers.checkpoint import load_tower

LARGE_BLOCKS = {"depth": 2, "num_heads": 16, "hidden_size": 1152, "intermediate_size": 4304}
GRIDS = [[1, 6, 10], [2, 4, 2]]
FP16_ERROR = 2e-3


class Start(NamedTuple):
    ours_first: bool
    attention: str
    most_bytes: float
    """Of vllm-ascend's."""


STARTS = {
    "ours-first-padded": Start(True, "npu_fused_infer_attention_score", 0.73),
    "ours-last-unpadded": Start(False, "npu_fusion_attention", 0.66),
}
model = peer_run = None  # in the worker


def start_worker(checkpoint, start):
    global model, peer_run
    pins = (
        f"attention={start.attention},rotary_pack=triton,add_layer_norm=npu_add_layer_norm,gelu=npu_gelu,mrope=triton"
    )
    os.environ["VLLM_ASCEND_VIT_KERNELS"] = pins
    start_process(start.ours_first)
    peer_run = run_peer(load_tower(checkpoint, torch.float16, torch.device("cpu")), pixels_for(GRIDS), GRIDS)
    model = build_model(checkpoint, start.ours_first)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("model"), vision=LARGE_BLOCKS | {"deepstack_visual_indexes": [1]})


@pytest.fixture(scope="module", params=STARTS.values(), ids=STARTS)
def start(request):
    return request.param


@pytest.fixture(scope="module")
def in_worker(checkpoint, start):
    with ProcessPoolExecutor(1, get_context("spawn")) as worker:
        worker.submit(start_worker, checkpoint, start).result()
        yield lambda function: worker.submit(function).result()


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


def run_both_attention_layers():
    from vllm.model_executor.models.qwen3 import Qwen3Attention

    layer = model.language_model.model.layers[0].self_attn
    rotated, results = [], []
    layer.attn.forward = lambda *qkv: rotated.append(torch.cat(qkv, dim=1)) or qkv[0]  # it has no KV cache here
    positions, hidden = torch.randint(500, (3, 9)), torch.randn(9, layer.hidden_size, dtype=torch.float16)
    for forward in (type(layer).forward, Qwen3Attention.forward):
        with Observer() as observer:
            forward(layer, positions, hidden)
        results.append({op for op in observer.ops if "mrope" in op})
    return relative_error(*rotated), *results


def test_our_mrope_runs_and_matches_theirs(in_worker):
    error, ours, theirs = in_worker(run_both_attention_layers)
    assert ours == {"vllm_ascend_vit::mrope"}
    assert theirs == {f"vllm::{VLLM_ASCEND_OP}"}
    assert error < FP16_ERROR


def check_their_mrope_as_a_candidate():
    for name in ("mrope-qwen3", "mrope-qwen3-235b-in-place", "mrope-qwen3-text-thousands", "mrope-qwen3.5"):
        case = TRITON_CASES[name]
        candidates = {candidate.name: candidate for candidate in case.candidates(DEVICES["cpu"], torch.float16)}
        assert_matches_reference(case, candidates[VLLM_ASCEND_OP], torch.float16)


def test_their_mrope_is_a_candidate(in_worker):
    in_worker(check_their_mrope_as_a_candidate)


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
