"""Peak bytes of the tensors that a call makes, beyond its result."""

import random
from math import prod

import pytest
import torch

from tests.support.observers import Observer
from tests.support.towers import our_tower, pixels_for
from vllm_ascend_vit.devices.cpu import Cpu
from vllm_ascend_vit.planning.plan import Span
from vllm_ascend_vit.tower import geometry


def peak(group, checkpoint, grids, dtype=torch.float32, **settings):
    """Also the bound that vLLM is shown. Untiled, as on an accelerator."""
    tower, pixels = our_tower(checkpoint, group, dtype, **settings), pixels_for(grids)
    tower(pixels, grids)  # fills the host's tables
    usual, Cpu.row_tile = Cpu.row_tile, None
    try:
        with Observer() as observer:
            result = tower(pixels, grids)
    finally:
        Cpu.row_tile = usual
    bound = tower.adapter.runner.peak_bytes(tower.adapter.setup(), sum(map(prod, grids)))
    return observer.peak_bytes - result.nbytes, bound


def most(outcomes):
    return max(used for used, _ in outcomes)


@pytest.mark.parametrize("ranks", [1, 2])
def test_ten_times_the_frames_take_no_more_memory(groups, with_heads, ranks):
    few, many = (
        most(groups.run(ranks, peak, with_heads[16], [(frames, 8, 8)], patch_budget=256)) for frames in (8, 80)
    )
    assert many <= 1.2 * few


def test_a_shared_frames_memory_falls_with_the_ranks(groups, with_heads):
    two, four, eight = (
        most(groups.run(ranks, peak, with_heads[16], [(1, 32, 32)], plan="shared")) for ranks in (2, 4, 8)
    )
    assert four <= 0.55 * two
    assert eight <= 0.55 * four


@pytest.mark.parametrize("seed", range(12))
def test_no_plan_needs_more_than_vllm_is_shown(groups, checkpoint, seed):
    rng = random.Random(seed)
    grids = [(rng.choice([1, 3]), 2 * rng.randint(1, 10), 2 * rng.randint(1, 10)) for _ in range(rng.randint(1, 5))]
    settings = {"patch_budget": rng.choice([16, 128]), "plan": ["auto", "shared", "whole"][seed % 3]}
    dtype = rng.choice([torch.float32, torch.bfloat16])
    for used, bound in groups.run(rng.choice([1, 2, 3, 5, 8]), peak, checkpoint, grids, dtype, **settings):
        assert 0 < used <= bound


def test_a_pictures_geometry_is_sent_as_a_row_and_a_column_for_each_patch(checkpoint, monkeypatch):
    shape, sent = our_tower(checkpoint, None).shape, []
    monkeypatch.setattr(geometry, "upload", lambda x, _: sent.append(x.nbytes) or x)
    (frame,) = shape.frames([(1, 188, 252)])
    made = geometry.geometry_of([Span(frame, 0, frame.patches)], shape, 12, torch.device("cpu"))
    assert made.cos_sin.shape == (frame.patches, shape.head_size)
    assert 16 * frame.patches < sum(sent) < 18 * frame.patches
