"""The whole tower on the NPU's code path, against transformers."""

import os
from unittest.mock import patch

import pytest
import torch

from tests.ascend.stand_in import StandInNpu
from tests.support.checkpoints import random_checkpoint
from tests.support.towers import pixels_for, relative_error, stock_embeddings
from vllm_ascend_vit import VisionTower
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


def encode(rank, alone, checkpoint, dtype, plan, kernels):
    variables = {"VLLM_ASCEND_VIT_PLAN": plan, "VLLM_ASCEND_VIT_KERNELS": kernels}
    with patch.dict(DEVICES, cpu=StandInNpu()), patch.dict(os.environ, variables):
        settings.cache_clear()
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
    # In 16 bits, the measure is how far transformers itself then is from its fp32 result.
    allowed = max(1e-5, 1.25 * relative_error(stock_embeddings(checkpoint, GRIDS, dtype), truth))
    for embeddings in pool.run(encode, ranks == 1, checkpoint, dtype, plan, kernels):
        assert relative_error(embeddings, truth) < allowed
