"""Compact patches on real ranks, against transformers' tower on the same pixels written out in full."""

from copy import deepcopy
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.support.family_towers import TOWERS, stock_tower, tower_checkpoint
from tests.support.towers import relative_error
from vllm_ascend_vit.hosts.transformers.adapter import Adapter
from vllm_ascend_vit.media import compact
from vllm_ascend_vit.media.compact import Normalisation, PatchBatch, Patches
from vllm_ascend_vit.settings import Settings

CLIP = Normalisation((122.8, 116.7, 104.1), (68.5, 66.6, 70.3))
HALF = Normalisation((127.5,) * 3, (127.5,) * 3)
# The order of an item's distinct frames, its height and width, its steps, and its normalisation.
ITEMS = [([0], 10, 12, 1, CLIP), ([0, 1, 0, 0, 2, 1], 4, 10, 2, CLIP), ([0, 0], 2, 2, 2, HALF)]
GRIDS = [(len(order), height, width) for order, height, width, *_ in ITEMS]
DISTINCT_PATCHES = 10 * 12 + 3 * 4 * 10 + 2 * 2


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return cache(lambda name: tower_checkpoint(tmp_path_factory.mktemp("model"), TOWERS[name]))


def both_forms(side):
    generator, items, full = torch.Generator().manual_seed(0), [], []
    for order, height, width, steps, normalisation in ITEMS:
        size = (max(order) + 1, height * width, 3, steps, side**2)
        pixels = torch.randint(256, size, generator=generator, dtype=torch.uint8)[order]
        mean, std = torch.tensor(normalisation)[..., None, None]
        full.append(((pixels - mean) / std).expand(-1, -1, -1, 2, -1).flatten(2).flatten(0, 1))
        items.append(Patches.without_repeats(pixels, 2, normalisation))
    return PatchBatch(items), torch.cat(full)


def run(group, checkpoint, name, plan):
    adapter = Adapter(deepcopy(stock_tower(checkpoint, TOWERS[name])), group)
    stock_tower.cache_clear()
    adapter.runner.settings = Settings(plan=plan)
    batch, _ = both_forms(adapter.runner.shape.patch_size)
    with patch.object(compact, "upload", wraps=compact.upload) as upload:
        result = adapter(batch, GRIDS)
    return result, sum(len(call.args[0]) for call in upload.call_args_list if call.args[0].dtype == torch.uint8)


@pytest.mark.parametrize(("ranks", "plan"), [(1, "auto"), (2, "whole"), (3, "shared")])
@pytest.mark.parametrize("name", ["Qwen3.5 0.8B", "Qwen2.5-VL"])
@torch.no_grad()
def test_each_distinct_patch_is_uploaded_by_one_rank(groups, checkpoints, name, ranks, plan):
    tower = stock_tower(checkpoints(name), TOWERS[name])
    wanted = tower(both_forms(tower.config.patch_size)[1], torch.tensor(GRIDS)).pooler_output
    results, uploaded = zip(*groups.run(ranks, run, checkpoints(name), name, plan), strict=True)
    assert all(relative_error(result, wanted) < 1e-5 for result in results)
    assert sum(uploaded) == DISTINCT_PATCHES


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rounds_as_the_host", [True, False])
def test_written_out_it_is_the_full_form_exactly(dtype, rounds_as_the_host):
    batch, full = both_forms(16)
    with patch.object(compact, "_rounds_as_the_host", return_value=rounds_as_the_host):
        assert torch.equal(batch.whole(torch.device("cpu"), dtype), full.to(dtype))


@pytest.mark.parametrize("values", [48, 49])
def test_frames_are_equal_only_if_every_byte_is(values):
    frames = np.random.default_rng(0).integers(256, size=(1, 400, 3, 1, values), dtype=np.uint8).repeat(5, axis=0)
    frames[1, 7, 1, 0, 5] ^= 1
    frames[3, 9, 0, 0, 8:24] = np.roll(frames[3, 9, 0, 0, 8:24], 8)  # which keeps its sums
    item = Patches.without_repeats(torch.from_numpy(frames), 1)
    assert item.order == [0, 1, 0, 2, 0]
    assert np.array_equal(item.pixels[item.order], frames)
