import pytest
import torch

from tests.kernels import exact
from tests.kernels.support import assert_rounded_once, each_dtype, far_apart, ops, refuses, scattered

MODELS = {
    "qwen3-vl": {"head_size": 128, "sections": [24, 20, 20], "interleaved": True},
    "qwen3.5": {"head_size": 256, "sections": [11, 11, 10], "interleaved": True, "offset": 1.0},
    "qwen2.5-vl": {"head_size": 128, "sections": [16, 24, 24], "interleaved": False},
}


def arguments(
    head_size=8, sections=(2, 1, 1), interleaved=True, offset=0.0, tokens=5, dtype=torch.float32, norm=True, heads=4
):
    """In the op's order. The table is random, as no formula's is: a kernel that rebuilt it, losing YaRN, would fail."""
    return {
        "positions": torch.randint(50, (3, tokens)),
        "query": torch.randn(tokens, heads * head_size).to(dtype),
        "key": torch.randn(tokens, 2 * head_size).to(dtype),
        "cos_sin_cache": torch.randn(50, 2 * sum(sections)).to(dtype),
        "head_size": head_size,
        "sections": list(sections),
        "interleaved": interleaved,
        "q_norm_weight": torch.randn(head_size).to(dtype) if norm else None,
        "k_norm_weight": torch.randn(head_size).to(dtype) if norm else None,
        "norm_weight_offset": offset,
        "eps": 1e-6,
    }


def check_both_ops(args):
    expected = exact.mrope(*args.values())
    returned = ops.mrope(**args)
    ops.mrope_(**args)  # would rotate twice if the first call had written to its inputs
    for new, in_place, wanted in zip(returned, (args["query"], args["key"]), expected, strict=True):
        assert new.is_contiguous()
        assert torch.equal(new, in_place)
        assert_rounded_once(new, wanted)


@each_dtype
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_models(instruction_set, model, norm, dtype):
    check_both_ops(arguments(**MODELS[model], tokens=19, dtype=dtype, norm=norm))


def test_views_of_qkv_and_of_a_wider_position_buffer(instruction_set):
    args = arguments(**MODELS["qwen3-vl"])
    qkv = torch.randn(5, 8 * 128).bfloat16()
    query, key, value = qkv.split([4 * 128, 2 * 128, 2 * 128], 1)
    value_before = value.clone()
    check_both_ops(args | {"query": query, "key": key, "positions": torch.randint(50, (3, 40))[:, 7:17:2]})
    assert torch.equal(value, value_before)


def test_query_and_key_may_alternate_head_by_head():
    query, key = torch.randn(5, 4, 2, 8).unbind(2)
    check_both_ops(arguments() | {"query": query, "key": key})


@each_dtype
def test_partial_rotary_stays_inside_the_table_and_leaves_the_rest(instruction_set, dtype):
    args = arguments(**MODELS["qwen3.5"], dtype=dtype, norm=False)
    args["cos_sin_cache"] = scattered(args["cos_sin_cache"], gap=0)
    args["positions"][:, 0] = 49
    rest = args["query"].view(5, 4, 256)[..., 64:]
    rest_before = rest.clone()
    check_both_ops(args)
    assert torch.equal(rest, rest_before)


def test_one_row_of_positions_needs_no_sections(instruction_set):
    check_both_ops(arguments() | {"positions": torch.randint(50, (5,)), "sections": []})


def test_no_tokens():
    check_both_ops(arguments(tokens=0))


def test_float16_in_the_thousands_is_normed_in_float32(instruction_set):
    args = arguments(**MODELS["qwen3-vl"], dtype=torch.float16)
    args["query"] *= 8000
    check_both_ops(args)


def test_more_than_65535_tokens(threads):
    check_both_ops(arguments(tokens=70_001, dtype=torch.bfloat16, heads=1))


@pytest.mark.parametrize("name", ["query", "key", "cos_sin_cache"])
def test_offsets_past_2_to_the_31(instruction_set, name):
    args = arguments(dtype=torch.bfloat16)
    args["positions"] = args["positions"].int()
    args["positions"][:, 0] = 49
    check_both_ops(args | {name: far_apart(args[name])})


@pytest.mark.parametrize("position", [-1, 50, 2**32 + 1])
@pytest.mark.parametrize("axis", range(3))
def test_a_position_outside_the_table_is_refused_before_any_write(position, axis):
    args = arguments(tokens=10_000)
    args["positions"][axis, -1] = position
    before = args["query"].clone()
    with refuses(f"position {position} of token 9999 is outside cos_sin_cache, which has 50 rows"):
        ops.mrope_(**args)
    assert torch.equal(args["query"], before)


BAD_INPUT = [
    ("positions", torch.zeros(3, 5), "positions must be int64 or int32, got float32"),
    ("positions", torch.zeros(2, 5).long(), "positions must be [3, tokens] = [3, 5], got [2, 5]"),
    ("positions", torch.zeros(4).long(), "positions must be [tokens] = [5], got [4]"),
    ("positions", torch.tensor(0), "positions must be [3, tokens] = [3, 5], got []"),
    ("query", torch.zeros(5, 30), "query's width 30 is not a multiple of head_size 8"),
    ("query", torch.zeros(5, 4, 6), "query must be [tokens, heads, head_size] = [*, *, 8], got [5, 4, 6]"),
    ("query", torch.zeros(8), "query must be [tokens, heads, head_size] = [*, *, 8], got [8]"),
    ("query", torch.zeros([1] * 6), "query has too many axes: [1, 1, 1, 1, 1, 1]"),
    ("query", torch.zeros(5, 8).double(), "query must be float32 or bfloat16 or float16, got float64"),
    ("query", torch.zeros(8, 5).T, "query must have a dense last axis, got strides [1, 5]"),
    ("key", torch.zeros(4, 1, 8), "key must be [tokens, heads, head_size] = [5, *, 8], got [4, 1, 8]"),
    ("key", torch.zeros(5, 8).half(), "key must be float32, got float16"),
    ("key", torch.zeros(5, 8, device="meta"), "Meta"),
    ("cos_sin_cache", torch.zeros(50, 10), "cos_sin_cache's width must be even and from 2 to head_size 8, got 10"),
    ("cos_sin_cache", torch.zeros(50, 7), "cos_sin_cache's width must be even and from 2 to head_size 8, got 7"),
    ("cos_sin_cache", torch.zeros(50), "cos_sin_cache must be [positions, rotary_size] = [*, *], got [50]"),
    ("cos_sin_cache", torch.zeros(50, 8).half(), "cos_sin_cache must be float32, got float16"),
    ("head_size", 0, "head_size must be positive, got 0"),
    ("sections", [2, 2], "sections must be three counts that add up to 4, half the rotary size, got [2, 2]"),
    ("sections", [2, 2, 2], "got [2, 2, 2]"),
    ("sections", [3, 2, -1], "got [3, 2, -1]"),
    ("q_norm_weight", torch.zeros(7), "q_norm_weight must be [head_size] = [8], got [7]"),
    ("k_norm_weight", torch.zeros(8).half(), "k_norm_weight must be float32, got float16"),
    ("k_norm_weight", torch.zeros(1).expand(8), "k_norm_weight must have a dense last axis, got strides [0]"),
    ("eps", -1.0, "eps must not be negative, got -1"),
]


@pytest.mark.parametrize("op", [ops.mrope, ops.mrope_], ids=["mrope", "mrope_"])
@pytest.mark.parametrize(("name", "value", "message"), BAD_INPUT)
def test_bad_input(op, name, value, message):
    with refuses(message):
        op(**arguments() | {name: value})


def test_only_the_in_place_op_refuses_overlap():
    args = arguments()
    for change, message in [
        ({"key": args["query"][:, 8:]}, "query is written, so it must not share memory with key"),
        ({"k_norm_weight": args["key"][1, :8]}, "key is written, so it must not share memory with k_norm_weight"),
        ({"key": args["key"][:1].expand(5, 16)}, "must not overlap itself, got shape [5, 16] with strides [0, 1]"),
    ]:
        assert_rounded_once(ops.mrope(**args | change)[1], exact.mrope(*(args | change).values())[1])
        with refuses(message):
            ops.mrope_(**args | change)
