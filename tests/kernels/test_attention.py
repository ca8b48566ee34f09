from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from tests.kernels import exact
from tests.kernels.support import far_apart, needs_attention, ops, refuses


def random_qkv(rows, heads=2, size=72, spread=1.0):
    """Views of one [rows, 3, heads, size] tensor, with logits of the given standard deviation."""
    qkv = torch.randn(rows, 3, heads, size)
    qkv[:, :2] *= spread**0.5
    return qkv.bfloat16().unbind(1)


def attend(query, key, value, query_lengths=None, key_lengths=None):
    out = torch.full(query.shape, torch.nan, dtype=torch.bfloat16)
    lengths = query_lengths or [len(query)], key_lengths or [len(key)]
    ops.attention(query, key, value, *lengths, query.shape[-1] ** -0.5, out)
    return out


def assert_as_accurate_as_torch(query, key, value, query_lengths=None, key_lengths=None):
    query_lengths, key_lengths = query_lengths or [len(query)], key_lengths or [len(key)]
    expected = exact.attention(query, key, value, query_lengths, key_lengths, query.shape[-1] ** -0.5)
    frames = zip(query.split(query_lengths), key.split(key_lengths), value.split(key_lengths), strict=True)
    theirs = torch.cat(
        [F.scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in qkv))[0].transpose(0, 1) for qkv in frames]
    )
    ours = attend(query, key, value, query_lengths, key_lengths)
    # Both round the weights to bf16, at different places; 1% covers the sampling noise between two such errors.
    assert (ours - expected).norm() <= 1.01 * (theirs - expected).norm()


@pytest.mark.parametrize("spread", [0.1, 1, 5, 30, 1000])
@pytest.mark.parametrize("size", [64, 72, 80])
@needs_attention
def test_head_sizes_from_flat_to_large_logits(size, spread):
    assert_as_accurate_as_torch(*random_qkv(768, size=size, spread=spread))


@pytest.mark.parametrize("heads", [1, 3])
@needs_attention
def test_ragged_frames(threads, heads):
    lengths = [1, 64, 1300, 3, 65, 127, 128, 129, 196, 17, 257, 40]
    assert_as_accurate_as_torch(*random_qkv(sum(lengths), heads, spread=3), lengths, lengths)


@needs_attention
def test_fewer_queries_than_keys(threads):
    query, key, value = random_qkv(1500, spread=3)
    assert_as_accurate_as_torch(query[:333], key, value, [300, 0, 33], [1000, 100, 400])


@pytest.mark.parametrize(("first", "last"), [(-3000, -3000), (3000, 3000), (-300, 300), (300, -300), (-45, 45)])
@needs_attention
def test_logits_that_sit_or_drift_far_from_zero(first, last):
    """Half of the queries drift, so the highest score moves in some lanes of a vector and not in others."""
    query, key, value = random_qkv(1000, size=64)
    query[:, :, 0] = 8 * (torch.arange(1000)[:, None] % 2)
    key[:, :, 0] = torch.linspace(first, last, 1000)[:, None]
    assert_as_accurate_as_torch(query, key, value)


@pytest.mark.parametrize("gain", [2.0**4, 2.0**8, 2.0**50])
@needs_attention
def test_every_query_retrieves_its_own_key_exactly(threads, gain):
    key = torch.randn(1111, 2, 72).sign().bfloat16()
    value = (torch.rand(1111, 2, 72) + 1).bfloat16()
    order = torch.randperm(1111)
    assert torch.equal(attend(key[order] * gain, key, value), value[order])


@needs_attention
def test_a_frame_of_65536_patches():
    """Its keys outgrow what a thread keeps packed, and the queries fill more than one group."""
    query, key, value = random_qkv(65_536, heads=1, spread=3)
    ours = attend(query[:2200], key, value)
    assert torch.equal(ours[-64:], attend(query[2136:2200], key, value))
    assert torch.equal(ours[:64], attend(query[:64], key, value))
    assert_as_accurate_as_torch(query[:200], key, value)


@needs_attention
def test_rescaling_in_every_key_block_does_not_add_up_to_a_bias():
    key, value = zeros(65_536, 1, 4), zeros(65_536, 1, 4)
    key[:, 0, 0] = torch.arange(65_536) // 256 / 256
    value[:32_768] = 1
    query = torch.linspace(1, 4, 64).view(16, 1, 4).bfloat16()
    expected = exact.attention(query, key, value, [16], [65_536], 0.5)
    torch.testing.assert_close(attend(query, key, value).double(), expected, rtol=2**-8, atol=0)


@needs_attention
def test_more_than_65535_rows(threads):
    query, key, value = random_qkv(66_000, heads=1, size=8)
    lengths = [60] * 1100
    assert_as_accurate_as_torch(query, key, value, lengths, lengths)


@pytest.mark.parametrize("name", ["query", "key", "value", "out"])
@needs_attention
def test_offsets_past_2_to_the_31(name):
    args = arguments()
    expected = attend(args["query"], args["key"], args["value"], [2, 3], [2, 3])
    args[name] = far_apart(args[name])
    ops.attention(**args)
    assert torch.equal(args["out"], expected)


@needs_attention
def test_nan_reaches_only_what_depends_on_it():
    query, key, value = random_qkv(300)
    query[5, 0, 0] = key[299, 1, 3] = torch.nan
    expected = exact.attention(query, key, value, [150, 150], [150, 150], 1.0)
    assert torch.equal(attend(query, key, value, [150, 150], [150, 150]).isnan(), expected.isnan())


@needs_attention
def test_concurrent_callers_do_not_share_scratch():
    inputs = [random_qkv(rows) for rows in (900, 300, 700, 100) * 3]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda qkv: attend(*qkv), inputs))
    for qkv, result in zip(inputs, results, strict=True):
        assert torch.equal(result, attend(*qkv))


@needs_attention
def test_the_callers_subnormals_survive():
    attend(*random_qkv(8))
    assert torch.tensor(1e-37) / 1000 > 0


@needs_attention
def test_activations_of_a_trained_tower(monkeypatch):
    from transformers import Dinov2Model

    model = Dinov2Model.from_pretrained("facebook/dinov2-small", attn_implementation="sdpa")
    channels = [Image.effect_mandelbrot((448, 336), (-2, -1.2, 1, 1.2), steps) for steps in (10, 30, 100)]
    pixels = torch.tensor([list(channel.tobytes()) for channel in channels]).view(1, 3, 336, 448) / 64 - 1
    layers = []

    def record(*qkv, sdpa=F.scaled_dot_product_attention, **options):
        layers.append([x[0].transpose(0, 1).bfloat16() for x in qkv[:3]])
        return sdpa(*qkv, **options)

    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(F, "scaled_dot_product_attention", record)
        model(pixels)
    assert len(layers) == 12
    for qkv in layers:
        assert_as_accurate_as_torch(*qkv)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def arguments():
    inputs = dict(zip(("query", "key", "value"), random_qkv(5, size=8), strict=True))
    return inputs | {"query_lengths": [2, 3], "key_lengths": [2, 3], "scale": 8**-0.5, "out": zeros(5, 2, 8)}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("query", zeros(5, 16), "query must be [queries, heads, size] = [*, *, *], got [5, 16]"),
        ("query", zeros(5, 2, 8).half(), "query must be bfloat16, got float16"),
        ("key", zeros(5, 1, 8), "key must be [keys, heads, size] = [*, 2, 8], got [5, 1, 8]"),
        ("key", zeros(5, 8, 2).mT, "key must have a dense last axis, got strides [16, 1, 2]"),
        ("value", zeros(4, 2, 8), "value must be [keys, heads, size] = [5, 2, 8], got [4, 2, 8]"),
        ("out", zeros(4, 2, 8), "out must be [queries, heads, out_size] = [5, 2, *], got [4, 2, 8]"),
        ("out", zeros(5, 2, 9), "out's head size 9 is more than value's 8"),
        ("out", zeros(5, 2, 8).float(), "out must be bfloat16, got float32"),
        ("out", zeros(5, 1, 8).expand(5, 2, 8), "out is written, so it must not overlap itself"),
        ("query_lengths", [5], "query_lengths has 1 frames, but key_lengths has 2"),
        ("query_lengths", [2, 4], "query_lengths add up to 6, but query has 5 rows"),
        ("query_lengths", [6, -1], "query_lengths must each be at least 0, got -1"),
        ("key_lengths", [5, 0], "key_lengths must each be at least 1, got 0"),
        ("key_lengths", [2**63 - 1, 7], "key_lengths overflow when 7 is added"),
        ("scale", -1.0, "scale must be positive and finite in float32, got -1"),
        ("scale", 1e300, "scale must be positive and finite in float32, got 1e+300"),
    ],
)
@needs_attention
def test_bad_input(name, value, message):
    with refuses(message):
        ops.attention(**arguments() | {name: value})


@needs_attention
def test_out_must_not_be_an_input():
    args = arguments()
    with refuses("out is written, so it must not share memory with key"):
        ops.attention(**args | {"out": args["key"]})
