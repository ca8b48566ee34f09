import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from math import inf, prod

import numpy as np
import pytest
import torch
from transformers.vision_utils import get_vision_window_index

from vllm_ascend_vit.models import BUILT_IN_SHAPES
from vllm_ascend_vit.planning import heads
from vllm_ascend_vit.planning.cost import CostModel
from vllm_ascend_vit.planning.planner import patch_limit, plan_batch
from vllm_ascend_vit.planning.profile import BUILT_IN_PROFILES
from vllm_ascend_vit.planning.windows import as_windows

LARGE = BUILT_IN_SHAPES["qwen3-vl-8b"][0]
FREE_LINKS = BUILT_IN_PROFILES["cpu"].model_copy(update={"link_bytes_per_second": {2: 1e30}, "collective_seconds": 0})


def cost_model(ranks, profile="910b"):
    return CostModel(LARGE, BUILT_IN_PROFILES[profile], ranks, 2)


def random_grids(rng):
    side = rng.choice([3, 12, 40, 70])
    return [
        (rng.choice([1, 1, 1, 2, 5, 17]), 2 * rng.randint(1, side), 2 * rng.randint(1, side))
        for _ in range(rng.choice([1, 1, 2, 3, 6, 20]))
    ]


def random_case(seed):
    rng = random.Random(seed)
    shape = replace(LARGE, heads=rng.choice([1, 2, 12, 14, 16, 20]))
    cost = CostModel(shape, rng.choice([*BUILT_IN_PROFILES.values(), FREE_LINKS]), seed % 32 + 1, 2)
    return random_grids(rng), cost, rng.choice([64, 2048, 8192]), rng.choice(["auto", "auto", "whole", "shared"])


@pytest.mark.parametrize("seed", range(192))
def test_each_patch_and_each_query_of_each_head_is_computed_once(seed):
    grids, cost, budget, mode = random_case(seed)
    ranks, head_count, total = cost.ranks, cost.shape.heads, sum(map(prod, grids))
    embedded, attended = np.zeros(total, np.int8), np.zeros((total, head_count), np.int8)
    for one in plan_batch(grids, cost, budget, mode):
        shared_rows = np.array([row for f in one.shared for row in range(f.first, f.first + f.patches)], dtype=int)
        assert sum(one.shards) == len(shared_rows)
        for rank in range(ranks):
            assert one.patches(rank) <= patch_limit(total, cost, budget, mode)
            for frame, start, stop in one.spans(rank):
                assert start % 4 == stop % 4 == 0
                embedded[frame.first + start : frame.first + stop] += 1
            for frame in one.whole[rank]:
                attended[frame.first : frame.first + frame.patches] += 1
            for piece in heads.pieces(one.shared, head_count, ranks, rank):
                assert len(piece.heads) in heads.piece_heads(head_count, ranks)
                assert set(piece.heads) <= set(heads.window(head_count, ranks, rank))
                attended[
                    shared_rows[piece.queries.start : piece.queries.stop], piece.heads.start : piece.heads.stop
                ] += 1
    assert (embedded == 1).all()
    assert (attended == 1).all()


def describe_plans():
    return [repr(plan_batch(*random_case(seed))) for seed in range(64)]


def test_every_process_makes_the_same_plans():
    program = f"import json, {__name__} as t; print(json.dumps(t.describe_plans()))"
    other = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "7"})
    assert json.loads(other) == describe_plans()


@pytest.mark.parametrize("seed", range(128))
def test_never_worse_than_either_extreme_that_fits_in_memory(seed):
    grids, cost, budget, _ = random_case(seed)
    plans = (plan_batch(grids, cost, budget, mode) for mode in ("auto", "whole", "shared"))
    for auto, whole, shared in zip(*plans, strict=True):
        patches = [whole.patches(rank) for rank in range(cost.ranks)]
        fits = max(patches) <= patch_limit(sum(patches), cost, budget, "auto")
        assert auto.seconds <= min(whole.seconds if fits else inf, shared.seconds)
        assert not whole.shared
        assert cost.ranks == 1 or not any(shared.whole)


def arithmetic_by_rank(plan, ranks):
    """Counted from the plan, not by the cost model."""
    linear = 2 * (4 * 1152**2 + 2 * 1152 * 4304)
    flops = np.zeros(ranks)
    for one in plan:
        keys = np.repeat(*[[frame.patches for frame in one.shared]] * 2) if one.shared else None
        for rank in range(ranks):
            flops[rank] += linear * one.patches(rank) + sum(4 * 1152 * frame.patches**2 for frame in one.whole[rank])
            for piece in heads.pieces(one.shared, 16, ranks, rank):
                flops[rank] += 4 * 72 * len(piece.heads) * keys[piece.queries.start : piece.queries.stop].sum()
    return flops


@pytest.mark.parametrize("ranks", range(2, 17))
def test_with_free_links_the_busiest_rank_is_within_5_percent_of_the_mean(ranks):
    rng = random.Random(ranks)
    batches = [[(1, 32, 16 * ranks)], [(ranks + 1, 16, 32)], *(random_grids(rng) for _ in range(60))]
    batches = [grids for grids in batches if sum(map(prod, grids)) >= 512 * ranks]
    assert len(batches) > 15
    for grids in batches:
        flops = arithmetic_by_rank(plan_batch(grids, CostModel(LARGE, FREE_LINKS, ranks, 2), 8192), ranks)
        assert flops.max() <= 1.05 * flops.mean(), grids


def test_one_large_image_is_shared():
    (one,) = plan_batch([(1, 68, 120)], cost_model(4), 8192)
    assert one.shards == (2040,) * 4


@pytest.mark.parametrize(
    ("profile", "grids", "shards", "padded"),
    [
        ("910c", [(1, 68, 120)], (2040,) * 4, False),
        ("910c", [(1, 66, 118)], (1948, 1948, 1948, 1944), True),
        ("910c", [(1, 70, 118)], (2068, 2068, 2068, 2056), True),
        ("910b", [(1, 70, 118)], (2068, 2064, 2064, 2064), False),
    ],
)
def test_one_image_is_padded_at_its_end_where_uneven_messages_are_slow(profile, grids, shards, padded):
    (one,) = plan_batch(grids, cost_model(4, profile), 8192)
    assert (one.shards, one.padded) == (shards, padded)


def test_padding_between_shards_must_be_worth_its_copies():
    cost = cost_model(4, "910c")
    assert cost.pads([2000, 1500, 2000, 2000])
    assert not cost.pads([20, 16, 20, 20])


def test_a_thumbnail_is_not_worth_an_exchange():
    (one,) = plan_batch([(1, 8, 8)], cost_model(4), 8192)
    assert not one.shared


def test_equal_frames_stay_whole():
    plan = plan_batch([(1, 22, 40)] * 200 + [(64, 22, 40)], cost_model(8), 8192)
    assert len(plan) > 1
    assert not any(one.shared for one in plan)


def test_only_the_odd_frame_of_a_video_is_shared():
    (one,) = plan_batch([(5, 32, 32)], cost_model(2, "cpu"), 8192)
    assert ([len(frames) for frames in one.whole], one.shards) == ([2, 2], (512, 512))


def test_shards_make_up_for_uneven_whole_frames():
    (one,) = plan_batch([(1, 48, 64), (3, 24, 24)], cost_model(2, "cpu"), 8192)
    assert len(one.shared) == 1
    assert one.shards[0] < one.shards[1]


def test_no_rank_gets_an_empty_shard_for_having_the_most_whole_patches():
    plans = [one for seed in range(192) for one in plan_batch(*random_case(seed))]
    mixed = [one for one in plans if any(one.whole) and sum(one.shards) >= LARGE.merge_unit * len(one.shards)]
    assert min(min(one.shards) for one in mixed) > 0


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_passes_do_not_grow_with_the_batch(ranks):
    plan = plan_batch([(5000, 22, 40)], cost_model(ranks), 8192)
    assert max(one.patches(rank) for one in plan for rank in range(ranks)) <= 8192


@pytest.mark.parametrize(
    ("grid", "message"), [((1, 3, 4), "multiples of 2"), ((0, 4, 4), "three positive"), ((4, 4), "three positive")]
)
def test_bad_grids(grid, message):
    with pytest.raises(ValueError, match=rf"grid_thw\[1\].*{message}"):
        plan_batch([(1, 2, 2), grid], cost_model(2), 8192)


@pytest.mark.parametrize("seed", range(64))
def test_no_window_is_cut_between_ranks(seed):
    grids, cost, budget, mode = random_case(seed)
    cost = CostModel(BUILT_IN_SHAPES["qwen2.5-vl-7b"][0], cost.profile, cost.ranks, 2)
    _, edges = get_vision_window_index(torch.tensor(grids), spatial_merge_size=2, window_size=112, patch_size=14)
    windows = []
    for one in plan_batch(grids, cost, budget, mode):
        for rank in range(cost.ranks):
            assert one.patches(rank) <= patch_limit(sum(map(prod, grids)), cost, budget, mode)
            windows += [
                (window.first, window.first + window.patches) for window in as_windows(one, rank, 8).whole[rank]
            ]
    assert sorted(windows) == list(pairwise(edges.tolist()))
