"""Quantised towers on several ranks, through vllm-ascend's own ModelSlim config, linear methods and loaders."""

import os
from contextlib import ExitStack, suppress
from functools import cache
from importlib import import_module
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from tests.ascend.w8a8 import DYNAMIC, STATIC, calibrate, inputs_of, quantised_checkpoint
from tests.ascend.worker import VENDOR_KERNELS, engine_config, load_model, small_checkpoint
from tests.support.observers import Observer
from tests.support.towers import relative_error
from vllm_ascend_vit.settings import settings
from vllm_ascend_vit.tools.ranks import PRELOADED, RankPool

PRELOADED.append("tests.ascend.preloaded")

FLASHCOMM_AND_NZ = ("--additional-config", '{"enable_flashcomm1": true, "weight_nz_mode": 2}')


class Case(NamedTuple):
    family: str
    scheme: str
    dtype: str = "bfloat16"


# With fp16, vllm-ascend hands dynamic W8A8's matmul a scale in fp16, which torch_npu does not document.
QWEN3_VL = [Case("qwen3_vl", STATIC), Case("qwen3_vl", DYNAMIC), Case("qwen3_vl", STATIC, "float16")]
OTHERS = [Case(family, STATIC) for family in ("qwen3_5", "qwen2_5_vl", "qwen3_omni_moe")]


class Result(NamedTuple):
    ours: Tensor
    hosts: Tensor
    """From the host's forward pass on the same layers, which we compare with at start-up and fall back to."""
    outcomes: dict
    ops: set[str]


def configure(checkpoint, case, *flags):
    ranks = torch.distributed.get_world_size()
    common = ("--quantization=ascend", f"--dtype={case.dtype}", f"--tensor-parallel-size={ranks}", "--enforce-eager")
    return engine_config(checkpoint, *common, *flags)


def embed(visual, case, forward=None):
    vars(visual)["input_norm"] = Tensor.to  # later releases would take the pixels for raw bytes
    (values, grids), forward = inputs_of(case.family), forward or visual
    return forward(values.to(getattr(torch, case.dtype)), grids.tolist() if case.family == "qwen2_5_vl" else grids)


def run_stock(rank, checkpoint, case, *flags):
    return embed(load_model(configure(checkpoint, case, *flags), stock=True).visual, case)


def run_ours(rank, checkpoint, case, plan, flags, mrope):
    os.environ.update(VLLM_ASCEND_VIT_PLAN=plan, VLLM_ASCEND_VIT_KERNELS=f"{VENDOR_KERNELS},mrope={mrope}")
    settings.cache_clear()
    model = load_model(configure(checkpoint, case, *flags))
    model.takeover.settle()
    with Observer() as observer:
        ours = embed(model.visual, case)
    hosts = embed(model.visual, case, type(model.visual).forward.__get__(model.visual))
    return Result(ours, hosts, dict(model.takeover.outcomes), set(observer.ops))


@pytest.fixture(scope="module")
def pools():
    with ExitStack() as started:
        yield cache(lambda ranks: started.enter_context(RankPool(ranks, "cpu")))


@pytest.fixture(scope="module")
def prepare(pools, tmp_path_factory):
    """A case's checkpoint, stock's embeddings on one rank, and the unquantised ones."""

    @cache
    def unquantised(family):
        checkpoint = small_checkpoint(tmp_path_factory.mktemp(family), family)
        return checkpoint, *calibrate(checkpoint, family)

    @cache
    def quantised(case):
        source, truth, seen = unquantised(case.family)
        folder, dtype = tmp_path_factory.mktemp(case.scheme), getattr(torch, case.dtype)
        checkpoint = quantised_checkpoint(source, folder, seen, case.scheme, dtype)
        return checkpoint, pools(1).run(run_stock, checkpoint, case)[0], truth

    return quantised


def assert_matches_stock_on_one_rank(pool, prepare, case, plan, flags=(), mrope="stock"):
    checkpoint, stock, truth = prepare(case)
    quantisation_error = relative_error(stock, truth)
    assert 0.01 < quantisation_error < 0.05
    for ours, hosts, outcomes, ops in pool.run(run_ours, checkpoint, case, plan, flags, mrope):
        assert all(outcome.ours != (outcome.detail == "pinned") for outcome in outcomes.values()), outcomes
        assert "npu::npu_quant_matmul" in ops
        assert any("alltoall" in op for op in ops) or plan == "whole"
        assert torch.equal(hosts, stock)
        # A rounding that moves an activation to the next integer is as large as the quantisation's own error.
        assert relative_error(ours, stock) < 1.25 * quantisation_error
        assert relative_error(ours, truth) < 1.1 * quantisation_error


@pytest.mark.parametrize("case", QWEN3_VL, ids="-".join)
@pytest.mark.parametrize(("ranks", "plan"), [(2, "whole"), (2, "shared"), (4, "shared")])
def test_matches_stock_on_one_rank(pools, prepare, case, ranks, plan):
    assert_matches_stock_on_one_rank(pools(ranks), prepare, case, plan)


@pytest.mark.parametrize("case", OTHERS, ids="-".join)
def test_the_other_families_match_stock_on_one_rank(pools, prepare, case):
    assert_matches_stock_on_one_rank(pools(2), prepare, case, "shared")


def test_vllm_ascend_alone_loses_the_bias_of_whole_layers(pools, prepare):
    """The fault that the tests above would see, and the reason for `keep_layers_whole`."""
    checkpoint, stock, _ = prepare(QWEN3_VL[0])
    first, second = pools(2).run(run_stock, checkpoint, QWEN3_VL[0], "--mm-encoder-tp-mode=data")
    assert torch.equal(first, stock)
    assert relative_error(second, stock) > 0.5


def test_the_tower_and_mrope_are_ours_with_flashcomm_and_nz_weights(prepare):
    with RankPool(2, "cpu") as pool:  # vllm-ascend remembers them
        assert_matches_stock_on_one_rank(pool, prepare, QWEN3_VL[0], "shared", FLASHCOMM_AND_NZ, mrope="npu_mrope")


def whole_layer(scheme):
    from vllm.model_executor.layers.linear import RowParallelLinear
    from vllm_ascend.quantization.method_adapters import AscendLinearMethod

    from vllm_ascend_vit.hosts.vllm.ascend_quantisation import keep_layers_whole

    class Config:
        def get_quant_method(self, layer, prefix):
            return AscendLinearMethod(scheme())

    layer = RowParallelLinear(1024, 256, params_dtype=torch.float16, quant_config=Config(), disable_tp=True)
    keep_layers_whole(layer)
    return layer


def parameter_shapes(rank, checkpoint):
    """Of a whole layer, under each scheme that can be built for this chip and this description."""
    from vllm.config import set_current_vllm_config
    from vllm_ascend.quantization.methods.registry import _SCHEME_REGISTRY

    config = configure(checkpoint, QWEN3_VL[0])
    load_model(config, stock=True)
    shapes = {}
    for (name, kind), scheme in _SCHEME_REGISTRY.items():
        with set_current_vllm_config(config), suppress(RuntimeError, ValueError, TypeError, AttributeError):
            if kind == "linear":
                shapes[name] = {name: weight.shape for name, weight in whole_layer(scheme).named_parameters()}
    return shapes


def test_no_scheme_sizes_a_whole_layer_by_the_ranks(pools, prepare):
    checkpoint, *_ = prepare(QWEN3_VL[0])
    [alone] = pools(1).run(parameter_shapes, checkpoint)
    assert {STATIC, DYNAMIC} < set(alone)
    assert pools(2).run(parameter_shapes, checkpoint) == [alone] * 2


def bias_of_a_compressed_layer(rank, checkpoint):
    load_model(configure(checkpoint, QWEN3_VL[0]), stock=True)
    layer = whole_layer(import_module("vllm_ascend._310p.quantization.methods.w8a8sc").AscendW8A8SCLinearMethod310)
    layer.quant_bias.fill_(7)
    layer.quant_method.process_weights_after_loading(layer)
    return layer.quant_bias.unique().tolist()


def test_the_310ps_compressed_layers_keep_their_bias(prepare):
    with RankPool(2, "cpu") as pool:  # the import replaces vllm-ascend's ModelSlim config
        assert pool.run(bias_of_a_compressed_layer, prepare(QWEN3_VL[0])[0]) == [[7], [7]]
