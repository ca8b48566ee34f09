"""What differs when the tower is on an accelerator, in a vendor's layers."""

from copy import deepcopy
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.family_towers import TOWERS, stock_tower, tower_checkpoint, tower_inputs
from tests.support.towers import relative_error
from vllm_ascend_vit.devices import DEVICES
from vllm_ascend_vit.devices.base import Candidate, Device
from vllm_ascend_vit.hosts.transformers.adapter import Adapter
from vllm_ascend_vit.models import describe
from vllm_ascend_vit.ops import reference
from vllm_ascend_vit.tower.forward import run_pass
from vllm_ascend_vit.tower.kernels import TowerKernels
from vllm_ascend_vit.tower.layers import Layers

META = torch.device("meta")


@pytest.fixture(scope="module")
def tower_of(tmp_path_factory):
    checkpoints = cache(lambda name: tower_checkpoint(tmp_path_factory.mktemp("model"), TOWERS[name]))
    return lambda name: deepcopy(stock_tower(checkpoints(name), TOWERS[name]))


class Uploads(TorchDispatchMode):
    """For each op that takes a host tensor to the device, whether the host would go on without waiting."""

    def __init__(self):
        super().__init__()
        self.pinned, self.free = [], []

    def pin(self, x):
        self.pinned.append(x.clone())
        return self.pinned[-1]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.is_meta:
            for x in tree_leaves(args):
                if torch.is_tensor(x) and x.is_cpu and x.ndim:
                    self.free.append(bool(kwargs.get("non_blocking")) and any(x is one for one in self.pinned))
        return result


def attention_with_offsets(query, key, value, lengths, scale, out):
    lengths.offsets(query.device)  # as a GPU's does


@pytest.mark.parametrize("input_device", ["cpu", "meta"])
@pytest.mark.parametrize("name", ["Qwen3.5 0.8B", "Qwen2.5-VL", "ASR 0.6B"])
@torch.no_grad()
def test_every_upload_is_from_pinned_memory(monkeypatch, tower_of, name, input_device):
    tower = tower_of(name)
    adapter = Adapter(tower, None)
    setup, shape = adapter.setup(), adapter.runner.shape
    kernels = TowerKernels({op: Candidate("reference", getattr(reference, op)) for op in setup.kernels})
    kernels["attention"] = Candidate("vendor", attention_with_offsets)
    setup = setup._replace(device=META, kernels=kernels)
    grids = [(2, 4, 4)] if TOWERS[name].attribute == "visual" else [(130, 130), (50, 50)]
    [plan] = adapter.runner.plan(setup, grids)
    shared, whole = plan.whole[0]
    plan = replace(plan, shared=(shared,), shards=(shared.patches,), whole=((whole,),))

    values, uploads = torch.zeros(shape.input_size(grids), device=input_device), Uploads()
    monkeypatch.setitem(DEVICES, "meta", Device())
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: uploads.pin(x))
    parts = describe(tower.to(META), Layers(setup))
    result = torch.empty(plan.patches(0) // shape.merge_unit, sum(tap.size for tap in parts.taps), device=META)
    with uploads:
        run_pass(setup, parts, plan, values, grids, result)
    assert set(uploads.free) == {True}


@torch.no_grad()
def test_an_rms_norm_keeps_its_bias(tower_of):
    """vllm-ascend adds one after the norm, for checkpoints whose quantisation needs it."""
    tower, generator = tower_of("Qwen2.5-VL"), torch.Generator().manual_seed(0)
    for norm in (norm for block in tower.blocks for norm in (block.norm1, block.norm2)):
        norm.bias = torch.randn(norm.weight.shape, generator=generator)
        norm.register_forward_hook(lambda norm, _, normed: normed + norm.bias)
    inputs = tower_inputs(TOWERS["Qwen2.5-VL"], [(1, 10, 12)])
    adapter = Adapter(tower, None)
    ours = adapter.runner(adapter.setup(), describe(tower, Layers(adapter.setup())), *inputs)
    assert relative_error(ours, tower(*inputs).pooler_output) < 1e-5
