"""The whole towers on the NPU's code path, against transformers."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from tests.ascend.stand_in import StandInNpu
from tests.support.checkpoints import random_checkpoint
from tests.support.family_towers import TOWERS, load_model, tower_checkpoint, tower_inputs
from tests.support.observers import Observer
from tests.support.towers import pixels_for, relative_error, stock_embeddings
from vllm_ascend_vit import VisionTower, accelerate
from vllm_ascend_vit.devices import DEVICES
from vllm_ascend_vit.ranks import RankPool
from vllm_ascend_vit.settings import settings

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
def on_the_npu(plan, kernels):
    variables = {"VLLM_ASCEND_VIT_PLAN": plan, "VLLM_ASCEND_VIT_KERNELS": kernels}
    with patch.dict(DEVICES, cpu=StandInNpu()), patch.dict(os.environ, variables):
        settings.cache_clear()
        yield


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
