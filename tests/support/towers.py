"""Batches for the tower, and transformers' answer to them."""

from functools import cache
from math import prod

import torch
from transformers import AutoModelForImageTextToText

from vllm_ascend_vit import VisionTower
from vllm_ascend_vit.settings import Settings

_loaded = cache(VisionTower.from_pretrained)


def pixels_for(grids, seed=0):
    return torch.randn(sum(map(prod, grids)), 1536, generator=torch.Generator().manual_seed(seed))


@cache
def stock_model(checkpoint, dtype=torch.float32):
    return AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=dtype)


@torch.no_grad()
def stock_embeddings(checkpoint, grids, dtype=torch.float32, pixels=None):
    pixels = pixels_for(grids) if pixels is None else pixels
    output = stock_model(checkpoint, dtype).model.visual(pixels.to(dtype), grid_thw=torch.tensor(grids))
    return torch.cat([output.pooler_output, *output.deepstack_features], dim=1)


def our_tower(checkpoint, group, dtype=torch.float32, **settings):
    """Loaded once a process."""
    tower = _loaded(checkpoint, dtype=dtype, group=group)
    tower.adapter.runner.settings = Settings(**settings)
    return tower


def our_embeddings(group, checkpoint, grids, dtype=torch.float32, **settings):
    return our_tower(checkpoint, group, dtype, **settings)(pixels_for(grids), torch.tensor(grids))


def relative_error(got, wanted):
    assert got.shape == wanted.shape
    return ((got.double() - wanted.double()).norm() / wanted.double().norm()).item()
