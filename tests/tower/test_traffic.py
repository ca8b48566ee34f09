"""What the ranks really send and launch."""

import pytest
import torch
import torch.distributed as dist

from tests.support.groups import error_of
from tests.support.observers import Observer
from tests.support.towers import our_tower, pixels_for

DEPTH = 3


def observe(group, checkpoint, grids, **settings):
    tower, pixels = our_tower(checkpoint, group, **settings), pixels_for(grids)
    with Observer() as observer:
        result = tower(pixels, grids)
    return result, observer.messages, observer.ops, observer.empty_inputs


def kinds(messages):
    return ["exchange" if "alltoall" in message.op else "gather" for message in messages]


@pytest.mark.parametrize("ranks", [2, 3, 4, 5, 8])
@pytest.mark.parametrize("grids", [[(1, 14, 22)], [(1, 6, 10)] * 5, [(1, 2, 2)]])
@pytest.mark.parametrize(("plan", "exchanges"), [("shared", 2 * DEPTH), ("whole", 0)])
def test_all_ranks_make_the_same_collectives_and_none_is_empty(groups, checkpoint, ranks, grids, plan, exchanges):
    for _, messages, _, empty_inputs in groups.run(ranks, observe, checkpoint, grids, plan=plan):
        # The first gather is the eight bytes with which the ranks compare their inputs.
        assert kinds(messages) == ["gather", *["exchange"] * exchanges, "gather"]
        assert messages[0].bytes_to_peers == 8 * (ranks - 1)
        assert all(message.smallest_split > 0 for message in messages)
        assert empty_inputs == []


@pytest.mark.parametrize("ranks", [3, 5, 8])
def test_an_idle_rank_runs_no_layer(groups, checkpoint, ranks):
    outcomes = groups.run(ranks, observe, checkpoint, [(1, 2, 2)])
    assert ["aten::addmm" in ops for _, _, ops, _ in outcomes] == [True] + [False] * (ranks - 1)


@pytest.mark.parametrize("ranks", [1, 3, 5, 8])
def test_an_empty_batch(groups, checkpoint, ranks):
    for result, messages, _, _ in groups.run(ranks, observe, checkpoint, []):
        assert (result.shape, result.dtype, result.device.type) == ((0, 3 * 128), torch.float32, "cpu")
        assert len(messages) == (ranks > 1)


def differ(group, checkpoint, rank_0, others):
    grids, patches, settings = others if dist.get_rank(group) else rank_0
    return error_of(our_tower(checkpoint, group, **settings), torch.zeros(patches, 1536), grids)


@pytest.mark.parametrize(
    ("others", "message"),
    [
        (([(1, 6, 4)], 24, {}), "differ in grid_thw: rank 0 has [[1, 4, 6]], but rank 1 has [[1, 6, 4]]"),
        (([], 0, {}), "differ in grid_thw"),
        (([(1, 4, 6)], 20, {}), "differ in pixel_values' shape"),
        (([(1, 4, 6)], 24, {"plan": "shared"}), "differ in plan"),
        (([(1, 4, 6)], 24, {"patch_budget": 8}), "differ in patch budget"),
    ],
)
def test_ranks_with_different_input_all_get_an_error(groups, checkpoint, others, message):
    assert all(message in error for error in groups.run(3, differ, checkpoint, ([(1, 4, 6)], 24, {}), others))
