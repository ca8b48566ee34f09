"""The whole towers on the NPU's code path, against transformers."""

import os
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from itertools import product
from unittest.mock import patch

import pytest
import torch

from tests.ascend.cases import QWEN2_5, QWEN3_5, Memory, Mrope
from tests.ascend.compilers import Recorder, binary_key
from tests.ascend.stand_in import StandInNpu
from tests.support.checkpoints import random_checkpoint
from tests.support.family_towers import TOWERS, load_model, tower_checkpoint, tower_inputs
from tests.support.observers import Observer
from tests.support.towers import pixels_for, relative_error, stock_embeddings
from vllm_ascend_vit import VisionTower, accelerate
from vllm_ascend_vit.devices import DEVICES
from vllm_ascend_vit.devices.npu import TILE_ELEMENTS
from vllm_ascend_vit.ops import reference
from vllm_ascend_vit.settings import Settings, settings
from vllm_ascend_vit.tools.ranks import RankPool

GRIDS = [[1, 6, 10], [3, 4, 2], [1, 2, 2]]
VENDOR = "rotary_pack=npu_rotary_mul,add_layer_norm=npu_add_layer_norm,gelu=npu_gelu"
TRITON = "rotary_pack=triton,add_layer_norm=triton,gelu=npu_gelu"
PADDED, UNPADDED = "attention=npu_fused_infer_attention_score", "attention=npu_fusion_attention"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Three heads of 72, which two ranks can't split evenly."""
    return random_checkpoint(tmp_path_factory.mktemp("model"), vision={"num_heads": 3, "hidden_size": 3 * 72})


@pytest.fixture(scope="module")
def pool():
    with RankPool(2, "cpu") as ranks:
        yield ranks


@contextmanager
def on_the_npu(plan, kernels, npu=None):
    variables = {"VLLM_ASCEND_VIT_PLAN": plan, "VLLM_ASCEND_VIT_KERNELS": kernels}
    with patch.dict(DEVICES, cpu=npu or StandInNpu()), patch.dict(os.environ, variables):
        settings.cache_clear()
        yield
    settings.cache_clear()


def allowed_error(truth, stock):
    """In 16 bits, the measure is how far transformers itself then is from its fp32 result."""
    return max(1e-5, 1.25 * relative_error(stock, truth))


def encode(rank, alone, checkpoint, dtype, plan, kernels):
    with on_the_npu(plan, kernels):
        tower = VisionTower.from_pretrained(checkpoint, dtype=dtype, group=None if alone else rank.group)
        return tower(pixels_for(GRIDS), torch.tensor(GRIDS))


@pytest.mark.parametrize(("ranks", "plan"), [(1, "whole"), (2, "whole"), (2, "shared")])
@pytest.mark.parametrize(
    ("dtype", "kernels"),
    [
        (torch.float32, f"{UNPADDED},{VENDOR}"),
        (torch.float32, f"{UNPADDED},{TRITON}"),
        (torch.bfloat16, f"{PADDED},{VENDOR}"),
        (torch.float16, f"{PADDED},{TRITON}"),
        (torch.bfloat16, ""),
    ],
    ids=["unpadded-vendor", "unpadded-triton", "padded-vendor", "padded-triton", "self-checked"],
)
def test_matches_transformers(pool, checkpoint, ranks, plan, dtype, kernels):
    truth = stock_embeddings(checkpoint, GRIDS)
    allowed = allowed_error(truth, stock_embeddings(checkpoint, GRIDS, dtype))
    for embeddings in pool.run(encode, ranks == 1, checkpoint, dtype, plan, kernels):
        assert relative_error(embeddings, truth) < allowed


# Qwen2.5-VL's first image has two windows. The recording has one: on a CPU, transformers 5.5 ignores their borders.
BATCHES = {"visual": [[1, 10, 4], [2, 2, 4]], "audio_tower": [330]}


@torch.no_grad()
def embed(module, values, sizes):
    output = module(values.to(module.dtype), sizes)
    return output.get("pooler_output", output.last_hidden_state)


def embed_accelerated(rank, module, values, sizes, kernels):
    with on_the_npu("shared", kernels):
        accelerate(module, rank.group).forward.adapter.setup()
        with Observer() as observer:
            return embed(module, values, sizes), set(observer.ops), len(observer.exchanges())


# One tower of each kind: Qwen3-Omni sees as Qwen3-VL does, and Qwen3-ASR hears as Qwen3-Omni. Interpreting Triton is
# slow, so our kernels meet these heads in test_kernels.py, but for the norm that Qwen3-VL doesn't have.
@pytest.mark.parametrize(
    ("name", "dtype", "attention", "rms_norm"),
    [
        ("Qwen3.5 0.8B", torch.bfloat16, PADDED, "npu_add_rms_norm"),
        ("Qwen2.5-VL", torch.float32, UNPADDED, "triton"),
        ("Qwen2.5-VL", torch.bfloat16, PADDED, "npu_add_rms_norm"),
        ("Omni audio", torch.float32, UNPADDED, "npu_add_rms_norm"),
    ],
    ids=str,
)
def test_other_families_match_transformers_on_two_ranks(pool, tmp_path, name, dtype, attention, rms_norm):
    tower = TOWERS[name]
    model = load_model(tower_checkpoint(tmp_path, tower), tower.family)
    [module] = [module for path, module in model.named_modules() if path.endswith(tower.attribute)]
    inputs = tower_inputs(tower, BATCHES[tower.attribute])
    truth = embed(module, *inputs)
    allowed = allowed_error(truth, embed(module.to(dtype), *inputs))
    kernels = f"{attention},{VENDOR},add_rms_norm={rms_norm}"
    for embeddings, ops, exchanges in pool.run(embed_accelerated, module, *inputs, kernels):
        assert relative_error(embeddings, truth) < allowed
        assert {attention.replace("attention=", "npu::"), "npu::npu_rotary_mul"} <= ops
        assert exchanges


class RecordingNpu(StandInNpu):
    """Our kernels' launches are noted, and the reference does their work: the interpreter would take minutes."""

    def __init__(self):
        super().__init__()
        self.recorder = Recorder(TILE_ELEMENTS, programs=1)

    def launcher(self):
        return self.recorder

    def candidates(self, op, spec):
        def noting(ours):
            return replace(ours, run=lambda *given: (ours.run(*given), getattr(reference, op)(*given))[1])

        return [noting(one) if one.ours else one for one in super().candidates(op, spec)]

    def take_binaries(self):
        launches, self.recorder.launches[:] = list(self.recorder.launches), []
        return set(map(binary_key, launches))


@torch.no_grad()
def binaries_of_the_check_and_of_passes(rank, module, batches, attention):
    kernels = f"{attention},rotary_pack=triton,add_layer_norm=triton,add_rms_norm=triton"
    with on_the_npu("auto", kernels, npu := RecordingNpu()):
        adapter = accelerate(module, rank.group).forward.adapter
        adapter.setup()
        checked = npu.take_binaries()
        for plan in ("whole", "shared"):
            adapter.runner.settings = Settings(plan=plan)
            for values, sizes in batches:
                embed(module, values, sizes)
        return checked, npu.take_binaries()


@pytest.mark.parametrize(
    ("name", "attention", "variants"),
    [("Omni vision", PADDED, 3), ("Qwen2.5-VL", UNPADDED, 2), ("Omni audio", PADDED, 2)],
)
def test_a_pass_needs_no_binary_that_the_self_check_has_not_run(pool, tmp_path, name, attention, variants):
    tower = TOWERS[name]
    model = load_model(tower_checkpoint(tmp_path, tower), tower.family, torch.float16)
    sizes = [[[1, 10, 6], [3, 2, 2]], [[1, 4, 8]]] if tower.attribute == "visual" else [[330, 9], [128]]
    batches = [tower_inputs(tower, batch) for batch in sizes]
    module = getattr(model.model, tower.attribute, None) or getattr(model, tower.attribute)
    for checked, served in pool.run(binaries_of_the_check_and_of_passes, module, batches, attention):
        assert served == checked
        assert len(served) == variants


@pytest.mark.parametrize("case", [Mrope(8, 2), Mrope(6, 1, **QWEN3_5), Mrope(7, 1, **QWEN2_5)], ids=["3", "3.5", "2.5"])
def test_a_step_needs_no_mrope_binary_that_the_self_check_has_not_run(monkeypatch, case):
    def step(tokens, text_only):
        arguments = replace(case, tokens=tokens, text_only=text_only).arguments(Memory(torch.bfloat16, "cpu"))
        torch.ops.vllm_ascend_vit.mrope(*arguments[:-1])

    monkeypatch.setattr(import_module("vllm_ascend_vit.ops.mrope"), "_kernels", {})
    with on_the_npu("auto", "mrope=triton", npu := RecordingNpu()):
        step(3, False)
        npu.recorder.launches.pop()  # the step's own, after those of the self-check that it set off
        checked = npu.take_binaries()
        for tokens, text_only in product((1, 2, 16, 37), (False, True)):
            step(tokens, text_only)
        assert npu.take_binaries() == checked
