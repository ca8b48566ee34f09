"""Ranks that are not given the same thing get an error, never a mixture."""

from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest
import torch

from tests.hosts.test_changed_models import assert_close, inputs_for, tiny
from tests.support.groups import error_of
from tests.support.towers import our_tower, pixels_for
from vllm_ascend_vit import VisionTower, accelerate
from vllm_ascend_vit.tower.agreement import checksum

GRIDS = [(1, 4, 6)]


def one_bit(pixels):
    pixels.view(torch.int32)[11, 700] ^= 1
    return pixels


DIFFERENCES = {
    "another picture": lambda _: pixels_for(GRIDS, seed=1),
    "one bit": one_bit,
    "two rows swapped": lambda pixels: pixels[[1, 0, *range(2, 24)]],
    "mirrored": lambda pixels: pixels.view(24, -1, 16).flip(2).flatten(1),
    "negated": torch.neg,
}


def differ(group, checkpoint, difference):
    tower, pixels = our_tower(checkpoint, group), pixels_for(GRIDS)
    error = error_of(tower, difference(pixels.clone()) if group.rank() == 2 else pixels, GRIDS)
    return error, tower(pixels.T.contiguous().T if group.rank() else pixels, GRIDS)  # equal, however laid out


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_different_pictures_of_one_size(groups, checkpoint, difference):
    for error, afterwards in groups.run(3, differ, checkpoint, DIFFERENCES[difference]):
        assert "the ranks differ in the checksum of pixel_values" in error
        assert "but rank 2 has" in error
        assert_close(afterwards, our_tower(checkpoint, None)(pixels_for(GRIDS), GRIDS))


def test_one_ranks_bad_dtype_is_an_error_on_all(groups, checkpoint):
    assert all("the ranks differ" in error for error, _ in groups.run(3, differ, checkpoint, torch.Tensor.byte))


@pytest.mark.parametrize(("name", "values"), [("Qwen3-VL", "pixel_values"), ("Omni audio", "input_features")])
def test_accelerate_compares_too(groups, name, values):
    def call(group):
        tower = accelerate(tiny(name), group)
        return error_of(tower, *inputs_for(tower, seed=group.rank()))

    assert all(f"differ in the checksum of {values}" in error for error in groups.run(2, call))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_checksum_tells_where_each_dot_is(dtype):
    """Plain sums of rows and columns would not."""
    places = [(row, column) for row in (0, 1, 7, 22) for column in (0, 1, 2, 16, 1534)]
    found = set()
    for dots in (pairs := list(combinations(places, 2))):
        picture = torch.ones(23 * 1535 + 1, dtype=dtype)[1:].view(23, 1535)  # of odd size, at an odd address
        picture[tuple(zip(*dots, strict=True))] = -1
        assert checksum(picture) == checksum(picture.clone())
        found.add(checksum(picture))
    assert len(found) == len(pairs)


def embed(tower, seed):
    output = tower(*inputs_for(tower, seed))
    return output if isinstance(output, torch.Tensor) else output.pooler_output


def two_jobs(build, group, towers):
    """With two towers, only their weights tell the jobs apart."""
    first, other = tiny(), tiny()
    other.merger.linear_fc2.bias.add_(1)
    first = build(first, group)
    return [(first, 0), (first, 1) if towers == 1 else (build(other, group), 0)]


def attempt(tower, seed):
    try:
        return embed(tower, seed)
    except ValueError as error:
        return str(error)


def from_threads(group, build, towers):
    jobs = two_jobs(build, group, towers)
    in_turn = jobs[:: -1 if group.rank() else 1]
    crossed = [attempt(*job) for job in in_turn]  # as threads do when they start in another order on each rank
    with ThreadPoolExecutor(2) as threads:
        raced = [threads.submit(attempt, *job) for job in jobs * 6]
    return crossed, [one.result() for one in raced], [embed(*job) for job in jobs]


@pytest.mark.parametrize("towers", [1, 2])
@pytest.mark.parametrize("build", [VisionTower, accelerate])
def test_two_threads_get_an_error_or_the_right_result(groups, build, towers):
    wanted = [embed(*job) for job in two_jobs(build, None, towers)]
    for crossed, raced, afterwards in groups.run(2, from_threads, build, towers):
        assert all("the ranks differ" in error for error in crossed)
        for got, right in zip(raced, wanted * 6, strict=True):
            assert "the ranks differ" in got if isinstance(got, str) else torch.allclose(got, right, atol=2e-4)
        assert_close(afterwards, wanted)
