"""The other families' towers, with their real heads, on real ranks against transformers'."""

from copy import deepcopy
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch

from tests.support.family_towers import TOWERS, stock_tower, tower_checkpoint, tower_inputs
from tests.support.observers import Observer
from tests.support.towers import relative_error
from vllm_ascend_vit import VisionTower, accelerate
from vllm_ascend_vit.devices.cpu import Cpu
from vllm_ascend_vit.settings import Settings
from vllm_ascend_vit.tower.attention import PassAttention

# Sides that are no multiple of a window; lengths that end inside a chunk, and at the end of a frame.
BATCHES = {
    "visual": {"one": [(1, 18, 14)], "mixed": [(1, 2, 2), (2, 2, 18), (1, 10, 12)]},
    "audio_tower": {"one": [2537], "mixed": [1, 800, 163, 901], "all shorter than a chunk": [37, 60]},
}
CASES = [(name, batch) for name, tower in TOWERS.items() for batch in BATCHES[tower.attribute]]
AUDIO = [name for name, tower in TOWERS.items() if tower.attribute == "audio_tower"]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return cache(lambda name: tower_checkpoint(tmp_path_factory.mktemp("model"), TOWERS[name]))


def fields(output):
    tensors = [output.last_hidden_state, output.pooler_output, *output.get("deepstack_features", ())]
    return [tensor for tensor in tensors if tensor is not None]


@cache
@torch.no_grad()
def stock_output(checkpoint, name, batch, dtype=torch.float32):
    tower = TOWERS[name]
    values, sizes = tower_inputs(tower, BATCHES[tower.attribute][batch])
    return stock_tower(checkpoint, tower, dtype)(values.to(dtype), sizes)


class Run(NamedTuple):
    output: dict
    patches: int
    """That went through a block on this rank."""
    exchanges: int
    peak_bytes: int
    bound_bytes: int


@torch.no_grad()
def run(group, checkpoint, name, batch, dtype=torch.float32, row_tile=100, **settings):
    tower = TOWERS[name]
    module = accelerate(deepcopy(stock_tower(checkpoint, tower, dtype)), group)
    stock_tower.cache_clear()  # or eight ranks would each keep every model
    adapter = module.forward.adapter
    adapter.runner.settings = Settings(**settings)
    setup = adapter.setup()
    inputs = tower_inputs(tower, BATCHES[tower.attribute][batch])
    rows, put = [], PassAttention.put

    def counting_put(attention, place, qkv, cos_sin):
        rows.append(len(qkv))
        put(attention, place, qkv, cos_sin)

    usual, Cpu.row_tile = Cpu.row_tile, row_tile
    try:
        with Observer() as observer, patch.object(PassAttention, "put", counting_put):
            output = module(*inputs)
    finally:
        Cpu.row_tile = usual
    bound = adapter.runner.peak_bytes(setup, len(output.last_hidden_state))
    return Run(output, sum(rows) // adapter.runner.shape.depth, len(observer.exchanges()), observer.peak_bytes, bound)


def assert_matches(output, wanted):
    assert output.keys() == wanted.keys()
    for got, expected in zip(fields(output), fields(wanted), strict=True):
        assert got.shape == expected.shape
        assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-4


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize(("name", "batch"), CASES)
def test_shared_frames_match_and_only_full_blocks_exchange(groups, checkpoints, name, batch, ranks):
    wanted = stock_output(checkpoints(name), name, batch)
    runs = groups.run(ranks, run, checkpoints(name), name, batch, plan="shared")
    total = len(wanted.last_hidden_state)
    # Qwen2.5-VL's checkpoint has two full blocks among its four, and its shards are cut to whole windows.
    full_blocks, slack = (2, 64) if name == "Qwen2.5-VL" else (2, 1) if name in AUDIO else (3, 4)
    assert sum(one.patches for one in runs) == total
    for one in runs:
        assert_matches(one.output, wanted)
        assert one.patches <= total / ranks + slack
        assert one.exchanges == 2 * full_blocks * (ranks > 1)


@pytest.mark.parametrize("name", TOWERS)
def test_whole_frames_in_several_passes_match_with_no_exchange(groups, checkpoints, name):
    for one in groups.run(2, run, checkpoints(name), name, "mixed", plan="whole", patch_budget=32):
        assert_matches(one.output, stock_output(checkpoints(name), name, "mixed"))
        assert one.patches > 0 == one.exchanges


@pytest.mark.parametrize("name", AUDIO)
def test_one_recording_spreads_over_the_ranks_by_default(groups, checkpoints, name):
    wanted = stock_output(checkpoints(name), name, "one")
    runs = groups.run(3, run, checkpoints(name), name, "one")
    assert_matches(runs[0].output, wanted)
    assert all(100 <= one.patches <= 122 for one in runs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["Qwen2.5-VL", "Omni audio"])
def test_16_bit_error_is_no_more_than_transformers_own(groups, checkpoints, name, dtype):
    truth, theirs = (
        stock_output(checkpoints(name), name, "mixed", one).pooler_output for one in (torch.float32, dtype)
    )
    for one in groups.run(2, run, checkpoints(name), name, "mixed", dtype, plan="shared"):
        assert relative_error(one.output.pooler_output, truth) <= 1.25 * relative_error(theirs, truth)


@pytest.mark.parametrize(("plan", "ranks"), [("whole", 1), ("shared", 3)])
@pytest.mark.parametrize("name", ["Qwen2.5-VL", "Omni audio"])
def test_no_plan_needs_more_than_vllm_is_shown(groups, checkpoints, name, plan, ranks):
    for one in groups.run(ranks, run, checkpoints(name), name, "one", row_tile=None, plan=plan):
        results = sum(tensor.nbytes for tensor in fields(one.output))
        assert 0 < one.peak_bytes - results <= one.bound_bytes


@torch.no_grad()
def test_sound_that_overflows_float16_is_clamped_as_in_transformers(checkpoints):
    tower = TOWERS["Omni audio"]
    stock = deepcopy(stock_tower(checkpoints("Omni audio"), tower, torch.float16))
    for layer in stock.layers:
        layer.fc2.bias[0] = 60000
    values, sizes = tower_inputs(tower, [130])
    wanted = stock(values, sizes).last_hidden_state
    assert wanted.isfinite().all()
    assert relative_error(accelerate(stock)(values, sizes).last_hidden_state, wanted) < 4e-3


@pytest.mark.parametrize("name", [name for name in TOWERS if name not in AUDIO])
def test_vision_tower_reads_each_checkpoint(checkpoints, name):
    inputs = tower_inputs(TOWERS[name], BATCHES["visual"]["mixed"])
    truth, theirs = (
        torch.cat(fields(stock_output(checkpoints(name), name, "mixed", dtype))[1:], dim=1)
        for dtype in (torch.float32, torch.bfloat16)
    )
    exact, packed = (VisionTower.from_pretrained(checkpoints(name), dtype) for dtype in (torch.float32, torch.bfloat16))
    assert relative_error(exact(*inputs), truth) < 1e-4
    assert relative_error(packed(*inputs), truth) <= 1.25 * relative_error(theirs, truth)


def test_a_model_with_no_vision_tower_is_refused(checkpoints):
    with pytest.raises(ValueError, match="has no vision tower"):
        VisionTower.from_pretrained(checkpoints("ASR 0.6B"))


@torch.no_grad()
def test_lengths_that_do_not_fit_the_features_are_refused(checkpoints):
    encoder = accelerate(deepcopy(stock_tower(checkpoints("Omni audio"), TOWERS["Omni audio"])))
    with pytest.raises(ValueError, match=r"input_features has shape \[128, 90\], but feature_lens describes \[128, 80"):
        encoder(torch.zeros(128, 90), feature_lens=torch.tensor([50, 30]))
    with pytest.raises(ValueError, match=r"feature_lens\[1\] is -10"):
        encoder(torch.zeros(128, 90), feature_lens=torch.tensor([100, -10]))
