"""Every family's towers on the accelerator, against transformers in float64 on the CPU."""

from contextlib import ExitStack
from copy import deepcopy
from functools import cache

import pytest
import torch

from tests.support.family_towers import TOWERS, stock_tower, tower_checkpoint, tower_inputs
from tests.support.towers import relative_error
from vllm_ascend_vit import accelerate
from vllm_ascend_vit.devices import find_device
from vllm_ascend_vit.settings import Settings
from vllm_ascend_vit.tools.ranks import RankPool

DEVICE = find_device()
CARDS = DEVICE.count() or 0
BATCHES = {"visual": [(1, 2, 2), (3, 6, 18), (1, 38, 50)], "audio_tower": [1, 800, 163, 2901]}
each_tower = pytest.mark.parametrize("name", TOWERS)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return cache(lambda name: tower_checkpoint(tmp_path_factory.mktemp("model"), TOWERS[name]))


@pytest.fixture(scope="module")
def pools():
    """With too few cards the ranks share the first, and gloo carries its tensors."""
    with ExitStack() as stack:
        yield cache(lambda ranks: stack.enter_context(RankPool(ranks, DEVICE.type if ranks <= CARDS else "cpu")))


def inputs(name, device, dtype):
    values, sizes = tower_inputs(TOWERS[name], BATCHES[TOWERS[name].attribute])
    return values.to(device, dtype), sizes.to(device)


def embeddings(output):
    last = output.last_hidden_state if output.pooler_output is None else output.pooler_output
    return torch.cat([last, *output.get("deepstack_features", ())], dim=1).cpu()


@cache
@torch.no_grad()
def stock(checkpoint, name, device, dtype):
    DEVICE.use_full_float32()
    return embeddings(stock_tower(checkpoint, TOWERS[name], dtype).to(device)(*inputs(name, device, dtype)))


@torch.no_grad()
def ours(rank, checkpoint, name, dtype, plan):
    """The embeddings, the kernels, and the bytes that the call took beside the most that vLLM is told it can."""
    DEVICE.use_full_float32()
    tower = accelerate(deepcopy(stock_tower(checkpoint, TOWERS[name], dtype)).to(DEVICE.type), rank.group)
    adapter, given = tower.forward.adapter, inputs(name, DEVICE.type, dtype)
    adapter.runner.settings = Settings(plan=plan)
    tower(*given)  # the matmul libraries take their workspaces
    peak_bytes = DEVICE.watch_memory()
    output = tower(*given)
    used = peak_bytes() - 2 * (output.last_hidden_state.nbytes + embeddings(output).nbytes)
    bound = adapter.runner.peak_bytes(adapter.setup(), len(output.last_hidden_state))
    return embeddings(output), str(adapter.setup().kernels), used, bound


@each_tower
@pytest.mark.parametrize(
    ("dtype", "ranks", "plan"),
    [
        (torch.float32, 1, "auto"),
        (torch.float16, 1, "auto"),
        (torch.bfloat16, 1, "auto"),
        (torch.bfloat16, 2, "shared"),
        (torch.float16, 3, "shared"),
        (torch.bfloat16, 3, "whole"),
    ],
    ids=str,
)
def test_ours_is_as_exact_as_transformers(pools, checkpoints, name, dtype, ranks, plan):
    checkpoint = checkpoints(name)
    truth = stock(checkpoint, name, "cpu", torch.float64)
    theirs = relative_error(stock(checkpoint, name, DEVICE.type, dtype), truth)
    for got, kernels, used, bound in pools(ranks).run(ours, checkpoint, name, dtype, plan):
        print(
            f"ours {relative_error(got, truth):.2e}, transformers {theirs:.2e}; {used:,} of {bound:,} bytes; {kernels}"
        )
        assert relative_error(got, truth) <= max(1.2 * theirs, 1e-5)
        assert ("attention=reference" in kernels) == (dtype == torch.float32)
        assert used <= bound
