"""Embeddings from real ranks against transformers'."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from tests.support.observers import Observer
from tests.support.towers import our_embeddings, our_tower, pixels_for, relative_error, stock_embeddings
from vllm_ascend_vit import VisionTower
from vllm_ascend_vit.devices.cpu import Cpu
from vllm_ascend_vit.planning.cost import CostModel
from vllm_ascend_vit.planning.profile import BUILT_IN_PROFILES
from vllm_ascend_vit.tower.memory import peak_bytes

BATCHES = {
    "one image": [(1, 14, 22)],
    "one 32x32 image": [(1, 2, 2)],
    "five images": [(1, 6, 10)] * 5,
    "video": [(5, 6, 8)],
    "mixed": [(1, 4, 6), (3, 2, 18), (1, 26, 18), (1, 2, 2), (2, 10, 6)],
}


def assert_all_match(results, wanted):
    assert all(torch.equal(result, results[0]) for result in results)
    assert relative_error(results[0], wanted) < 1e-4
    assert ((results[0] - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < 1e-4


@pytest.mark.parametrize("plan", ["auto", "whole", "shared"])
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5, 8])
def test_fp32(groups, checkpoint, ranks, batch, plan):
    results = groups.run(ranks, our_embeddings, checkpoint, BATCHES[batch], plan=plan)
    assert_all_match(results, stock_embeddings(checkpoint, BATCHES[batch]))


@pytest.mark.parametrize("ranks", [3, 5, 6, 8])
def test_towers_with_different_heads_take_turns_in_one_process(groups, with_heads, ranks):
    for batch in ("mixed", "one image"):
        for checkpoint in with_heads.values():
            results = groups.run(ranks, our_embeddings, checkpoint, BATCHES[batch], plan="shared")
            assert_all_match(results, stock_embeddings(checkpoint, BATCHES[batch]))


def mixed_passes(group, checkpoint, grids, profile):
    """Free links, so that even these small frames are worth sharing; small tiles, so that they straddle the shard."""
    tower = VisionTower.from_pretrained(checkpoint, dtype=torch.float32, group=group)
    runner = tower.adapter.runner
    runner.settings = runner.settings.model_copy(update={"patch_budget": 300})
    setup = tower.adapter.setup()
    setup.cost.__init__(runner.shape, profile, runner.ranks, 4)
    plan = runner.plan(setup, grids)
    usual, Cpu.row_tile = Cpu.row_tile, 40
    try:
        return tower(pixels_for(grids), grids), [(bool(one.shared), any(one.whole)) for one in plan]
    finally:
        Cpu.row_tile = usual


@pytest.mark.parametrize("links", [{}, {"overlap": True}, {"uneven_slowdown": 100}], ids=str)
@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_several_passes_with_whole_and_shared_frames_together(groups, checkpoint, ranks, links):
    grids = [(1, 2, 2), (2 * ranks, 12, 12), (ranks + 1, 8, 18)]
    free = {"link_bytes_per_second": {2: 1e10}, "collective_seconds": 0, "launch_seconds": 0} | links
    results, kinds = zip(
        *groups.run(ranks, mixed_passes, checkpoint, grids, BUILT_IN_PROFILES["cpu"].model_copy(update=free)),
        strict=True,
    )
    assert len(kinds[0]) > 1
    assert (True, True) in kinds[0]
    assert_all_match(results, stock_embeddings(checkpoint, grids))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_16_bit_error_is_no_more_than_transformers_own(groups, checkpoint, ranks, dtype):
    grids = BATCHES["mixed"]
    truth = stock_embeddings(checkpoint, grids)
    allowed = 1.25 * relative_error(stock_embeddings(checkpoint, grids, dtype), truth)
    for result in groups.run(ranks, our_embeddings, checkpoint, grids, dtype, plan="shared"):
        assert result.dtype == dtype
        assert relative_error(result, truth) <= allowed


def test_fp16_activations_in_the_thousands(checkpoint):
    grids = BATCHES["one image"]
    pixels = 2000 * pixels_for(grids)
    truth = stock_embeddings(checkpoint, grids, pixels=pixels)
    allowed = 1.25 * relative_error(stock_embeddings(checkpoint, grids, torch.float16, pixels), truth)
    assert relative_error(our_tower(checkpoint, None, torch.float16)(pixels, grids), truth) <= allowed


def test_a_callers_autocast_does_not_round_the_tower(checkpoint):
    grids, tower = BATCHES["one image"], our_tower(checkpoint, None)
    with torch.autocast("cpu", torch.bfloat16):
        result = tower(pixels_for(grids), grids)
    assert_all_match([result], stock_embeddings(checkpoint, grids))


def test_a_still_image_takes_the_summed_kernel_and_gives_the_same(checkpoint):
    grids = BATCHES["one image"]
    pixels = pixels_for(grids).view(-1, 3, 2, 256)[:, :, :1].expand(-1, -1, 2, -1).flatten(1)
    tower = our_tower(checkpoint, None)
    with torch.profiler.profile(record_shapes=True) as profile:
        result = tower(pixels, grids)
    inner_sizes = {event.input_shapes[0][1] for event in profile.events() if event.name == "aten::linear"}
    assert 768 in inner_sizes
    assert 1536 not in inner_sizes
    assert_all_match([result], stock_embeddings(checkpoint, grids, pixels=pixels))


def padded_pass(group, checkpoint, grids, shards):
    """All frames shared, in these shards. New buffers hold NaN, so the padding does."""
    tower, pixels = our_tower(checkpoint, group, plan="shared"), pixels_for(grids)
    runner, setup = tower.adapter.runner, tower.adapter.setup()
    plan = [replace(one, shards=shards, padded=True) for one in runner.plan(setup, grids)]
    torch.use_deterministic_algorithms(True)
    try:
        with patch.object(runner, "plan", lambda *_: plan), Observer() as observer:
            result = tower(pixels, grids)
    finally:
        torch.use_deterministic_algorithms(False)
    assert observer.exchanges() and not any(message.has_sizes for message in observer.exchanges())
    padding = setup._replace(cost=CostModel(runner.shape, BUILT_IN_PROFILES["910c"], runner.ranks, 4))
    assert observer.peak_bytes - result.nbytes <= peak_bytes(padding, max(shards))
    return result


@pytest.mark.parametrize(
    "shards", [(84, 80), (80, 84), (56, 56, 52), (80, 0, 84), (40, 64, 4, 56, 0), (80, 80, 4, 0, 0)]
)
def test_a_padded_exchange_passes_no_sizes_and_its_padding_is_never_read(groups, checkpoint, shards):
    grids = [(1, 10, 14), (1, 4, 6)]
    results = groups.run(len(shards), padded_pass, checkpoint, grids, shards)
    assert_all_match(results, stock_embeddings(checkpoint, grids))
