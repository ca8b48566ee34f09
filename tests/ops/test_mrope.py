"""The public ops. tests/kernels checks the arithmetic against float64."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad
from transformers import Qwen3VLTextConfig
from transformers.models.qwen3_vl import modeling_qwen3_vl as stock

from vllm_ascend_vit import mrope, mrope_
from vllm_ascend_vit.ops import mrope as op

SECTIONS = [24, 20, 20]
SIZES = [4 * 128, 2 * 128, 2 * 128]


def inputs(dtype=torch.float32, tokens=9):
    torch.manual_seed(0)
    angles = torch.arange(64.0)[:, None] / 5e6 ** (torch.arange(64) / 64)
    table = torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype)
    weights = {f"{name}_norm_weight": torch.randn(128).to(dtype) for name in "qk"}
    return torch.randint(64, (3, tokens + 3))[:, :tokens], torch.randn(tokens, sum(SIZES)).to(dtype), table, weights


@pytest.fixture(params=["cpp", "reference"])
def kernel(request, set_settings, monkeypatch):
    set_settings(KERNELS=f"mrope={request.param}")
    monkeypatch.setattr(op, "_kernels", {})


def from_transformers(positions, query, key, weights):
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": SECTIONS, "mrope_interleaved": True}
    cos, sin = stock.Qwen3VLTextRotaryEmbedding(Qwen3VLTextConfig(head_dim=128, rope_parameters=rope))(
        query, positions[:, None]
    )
    normed = [
        stock.Qwen3VLTextRMSNorm(128)(x.view(1, 9, -1, 128)) * weight
        for x, weight in zip((query, key), weights.values(), strict=True)
    ]
    return [x.reshape(9, -1) for x in stock.apply_rotary_pos_emb(*normed, cos, sin, unsqueeze_dim=2)]


@pytest.mark.parametrize("function", [mrope, mrope_])
def test_matches_transformers(kernel, function):
    positions, qkv, table, weights = inputs()
    original = qkv.clone()
    query, key, _ = qkv.split(SIZES, dim=1)
    wanted = from_transformers(positions, query, key, weights)
    got = function(positions, query, key, table, 128, SECTIONS, True, **weights)
    for a, b in zip(got, wanted, strict=True):
        torch.testing.assert_close(a, b, atol=2e-5, rtol=1e-5)
    in_place = torch.cat([*got, original[:, -SIZES[2] :]], dim=1)
    assert torch.equal(qkv, in_place if function is mrope_ else original)


def through_the_op(name):
    def call(positions, query, key, table, *layout, **weights):
        results = getattr(torch.ops.vllm_ascend_vit, name)(positions, query, key, table, *layout, **weights)
        return results or (query, key)

    return call


def loss_of(results):
    both = torch.cat(list(results), dim=1)
    return (both * torch.randn(both.shape, generator=torch.Generator().manual_seed(1))).sum()


@pytest.mark.parametrize("function", [mrope, mrope_, through_the_op("mrope"), through_the_op("mrope_")])
def test_gradients_match_transformers(kernel, function):
    positions, qkv, table, weights = inputs()
    leaves = [x.requires_grad_() for x in (qkv, *weights.values())]
    wanted = torch.autograd.grad(loss_of(from_transformers(positions, qkv[:, :512], qkv[:, 512:768], weights)), leaves)
    made = qkv.clone()
    results = function(positions, made[:, :512], made[:, 512:768], table, 128, SECTIONS, True, **weights)
    torch.testing.assert_close(torch.autograd.grad(loss_of(results), leaves), wanted, atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("function", [mrope, mrope_])
def test_the_tables_gradient_predicts_a_step(function):
    positions, qkv, table, _ = inputs()

    def loss(table):
        return loss_of(function(positions, qkv[:, :512].clone(), qkv[:, 512:768].clone(), table, 128, SECTIONS, True))

    step = torch.randn_like(table)
    change = loss(table + step) - loss(table)  # the result is linear in the table
    (gradient,) = torch.autograd.grad(loss(table.requires_grad_()), table)
    torch.testing.assert_close((gradient * step).sum(), change, atol=0, rtol=1e-4)


@pytest.mark.parametrize("function", [mrope, mrope_])
def test_compiled_gradients(function):
    positions, qkv, table, weights = inputs()
    leaves = [x.requires_grad_() for x in (qkv, *weights.values())]

    def layer(qkv):
        return function(positions, 2 * qkv[:, :512], 2 * qkv[:, 512:768], table, 128, SECTIONS, True, **weights)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(loss_of(one(qkv)), leaves) for one in (compiled, layer)))


@pytest.mark.parametrize("saved", [0, 1], ids=["query", "key"])
def test_autograd_notices_that_a_saved_tensor_was_rotated(kernel, saved):
    positions, qkv, table, _ = inputs()
    query_and_key = [x.clone() for x in qkv.split(SIZES, dim=1)[:2]]  # views would share one version counter
    loss = (query_and_key[saved] * torch.ones(1, requires_grad=True)).sum()
    mrope_(positions, *query_and_key, table, 128, SECTIONS, True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_derivatives_that_cannot_be_given_are_refused():
    positions, qkv, table, _ = inputs()
    query, key, _ = (x.clone() for x in qkv.split(SIZES, dim=1))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        mrope(positions, forward_ad.make_dual(query, query), key, table, 128, SECTIONS, True)
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        mrope_(positions, query.requires_grad_(), key, table, 128, SECTIONS, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["mrope", "mrope_"])
def test_opcheck(name, dtype):
    positions, qkv, table, weights = inputs(dtype)
    query, key, _ = (x.clone() if name == "mrope_" else x for x in qkv.split(SIZES, dim=1))
    arguments = (positions, query, key.unflatten(1, (2, 128)), table, 128, SECTIONS, True, *weights.values())
    torch.library.opcheck(getattr(torch.ops.vllm_ascend_vit, name).default, arguments)


def test_compiles_with_no_graph_break_and_no_copy():
    positions, qkv, table, weights = inputs()

    def layer(positions, qkv):
        query, key, _ = qkv.split(SIZES, dim=1)
        return mrope(positions, query, key, table, 128, SECTIONS, True, **weights)

    got, (code,) = run_and_get_code(torch.compile(layer, fullgraph=True, dynamic=True), positions, qkv)
    assert all(map(torch.equal, got, layer(positions, qkv)))
    assert "torch.ops.vllm_ascend_vit.mrope.default(" in code
    # A copy would be a generated kernel, or a buffer of the graph's own.
    assert not re.search(r"cpp_fused|= empty_strided_cpu\(|\.clone\(|\.copy_\(", code)


def test_overlapping_tensors_are_bad_input(set_settings, monkeypatch):
    set_settings(KERNELS="mrope=cpp")
    monkeypatch.setattr(op, "_kernels", {})
    positions, qkv, table, _ = inputs()
    with pytest.raises(ValueError, match="must not share memory"):
        mrope_(positions, qkv[:, :512], qkv[:, 384:640], table, 128, SECTIONS, True)


def test_no_tokens(kernel):
    positions, qkv, table, _ = inputs(tokens=0)
    query, key = mrope(positions, *qkv.split(SIZES, dim=1)[:2], table, 128, SECTIONS, True)
    assert (query.shape, key.shape) == ((0, 512), (0, 256))


@pytest.mark.parametrize("position", [-1, 64])
def test_a_position_outside_the_table_changes_nothing(kernel, position):
    positions, qkv, table, _ = inputs()
    positions[2, 5], original = position, qkv.clone()
    with pytest.raises(ValueError, match=f"position {position} is outside cos_sin_cache, which has 64 rows"):
        mrope_(positions, *qkv.split(SIZES, dim=1)[:2], table, 128, SECTIONS, True)
    assert torch.equal(qkv, original)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": torch.zeros(2, 9, dtype=torch.long)}, "positions must be"),
        ({"positions": torch.zeros(3, 9)}, "positions must be"),
        ({"query": torch.zeros(8, 512)}, r"query must be \[9, heads \* 128\]"),
        ({"key": torch.zeros(9, 200)}, "key must be"),
        ({"key": torch.zeros(128, 9).T}, "dense last axis"),
        ({"key": torch.zeros(9, 128).half()}, "key is torch.float16"),
        ({"cos_sin_cache": torch.zeros(64, 256)}, "at most head_size=128"),
        ({"mrope_section": [24, 20, 21]}, "add up to 64"),
        ({"q_norm_weight": torch.zeros(64)}, r"a norm weight must be \[128\]"),
        ({"query": torch.zeros(9, 128).double(), "key": torch.zeros(9, 128).double()}, "float64 is not supported"),
    ],
)
def test_bad_arguments(change, message):
    positions, qkv, table, _ = inputs()
    query, key, _ = qkv.split(SIZES, dim=1)
    arguments = {"positions": positions, "query": query, "key": key, "cos_sin_cache": table, "mrope_section": SECTIONS}
    with pytest.raises(ValueError, match=message):
        mrope(**arguments | change, head_size=128, interleaved=True)
