"""Seeded random shapes, dtypes and strides, each tensor against a guard page. `make test-sanitizers` runs these too."""

import pytest
import torch
from hypothesis import strategies as st

from tests.kernels import exact
from tests.kernels.support import (
    DTYPES,
    INSTRUCTION_SETS,
    Scattered,
    assert_rounded_once,
    needs_attention,
    ops,
    refuses,
    scattered,
    using,
)
from tests.support.properties import seeded
from vllm_ascend_vit.media.resampling import bicubic_axis

each_instruction_set = pytest.mark.parametrize("name", INSTRUCTION_SETS)
gaps = st.sampled_from([0, 1, 5])


def draw_tensor(data, dtype, *shape):
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 2**16)))
    return Scattered(torch.randn(shape, generator=generator).to(dtype), data.draw(gaps))


def draw_dtypes(data):
    """The activations' dtype, and that of a table or weight."""
    dtype = data.draw(st.sampled_from(DTYPES))
    return dtype, data.draw(st.sampled_from([dtype, torch.float32]))


@each_instruction_set
@seeded(100)
def test_mrope(name, data):
    dtype, table_dtype = draw_dtypes(data)
    sections = data.draw(st.lists(st.integers(0, 24), min_size=3, max_size=3).filter(sum))
    head_size = 2 * sum(sections) + data.draw(st.sampled_from([0, 1, 19, 64]))
    tokens, table_rows = data.draw(st.integers(0, 9)), data.draw(st.integers(1, 6))

    torch.manual_seed(tokens)
    positions = torch.randint(table_rows, (tokens, 3), dtype=data.draw(st.sampled_from([torch.int32, torch.int64])))
    positions = data.draw(
        st.sampled_from([scattered(positions.T, 2), scattered(positions, 1).T, scattered(positions, 0)[:, 2]])
    )
    operands, weights = [], []
    for heads in data.draw(st.tuples(st.integers(0, 5), st.integers(0, 3))):
        shape = data.draw(st.sampled_from([(heads, head_size), (heads * head_size,)]))
        operands.append(draw_tensor(data, dtype, tokens, *shape))
        weight_dtype = data.draw(st.sampled_from([None, dtype, torch.float32]))
        weights.append(weight_dtype and draw_tensor(data, weight_dtype, head_size).tensor)
    table = draw_tensor(data, table_dtype, table_rows, 2 * sum(sections)).tensor
    interleaved, offset = data.draw(st.booleans()), data.draw(st.sampled_from([0.0, 1.0]))
    args = (positions, *(x.tensor for x in operands), table, head_size, sections, interleaved, *weights, offset, 1e-2)

    expected = exact.mrope(*args)
    with using(name):
        returned = ops.mrope(*args)
        ops.mrope_(*args)
    for operand, new, wanted in zip(operands, returned, expected, strict=True):
        assert_rounded_once(new, wanted)
        assert torch.equal(operand.tensor, new)
        operand.assert_gaps_untouched()


@each_instruction_set
@seeded(60)
def test_rotary_pack(name, data):
    dtype = data.draw(st.sampled_from(DTYPES))
    patches, heads, half = data.draw(st.tuples(st.integers(0, 6), st.integers(1, 7), st.integers(1, 50)))
    windows, window_heads, padding = data.draw(st.tuples(st.integers(1, 5), st.integers(1, heads), st.integers(0, 20)))
    qkv = draw_tensor(data, dtype, patches, 3, heads, 2 * half).tensor
    cos_sin = draw_tensor(data, torch.float32, patches, 2 * half).tensor
    out = draw_tensor(data, dtype, windows, patches, 3, window_heads, 2 * half + padding)

    with using(name):
        ops.rotary_pack(qkv, cos_sin, out.tensor)
    assert_rounded_once(out.tensor, exact.rotary_pack(qkv, cos_sin, windows, window_heads, 2 * half + padding))
    out.assert_gaps_untouched()


@each_instruction_set
@seeded(60)
def test_add_layer_norm(name, data):
    dtype, weight_dtype = draw_dtypes(data)
    patches, width = data.draw(st.integers(0, 6)), data.draw(st.integers(1, 100))
    residual, delta = (draw_tensor(data, dtype, patches, width) for _ in range(2))
    weight, bias = (draw_tensor(data, weight_dtype, width).tensor for _ in range(2))
    total = residual.tensor + delta.tensor

    with using(name):
        normed = ops.add_layer_norm(residual.tensor, delta.tensor, weight, bias, 1e-2)
    assert torch.equal(residual.tensor, total)
    assert_rounded_once(normed, *exact.layer_norm(total, weight, bias, 1e-2))
    residual.assert_gaps_untouched()


@each_instruction_set
@seeded(30)
def test_gelu(name, data):
    dtype, _ = draw_dtypes(data)
    x = draw_tensor(data, dtype, data.draw(st.integers(0, 6)), data.draw(st.integers(1, 100)))
    before = x.tensor.double().clone()

    with using(name):
        ops.gelu_(x.tensor)
    assert_rounded_once(x.tensor, torch.nn.functional.gelu(before, approximate="tanh"), before.abs())
    x.assert_gaps_untouched()


@needs_attention
@seeded(150)
def test_attention(data):
    frames = data.draw(st.lists(st.tuples(st.integers(0, 150), st.integers(1, 300)), min_size=1, max_size=3))
    query_lengths, key_lengths = map(list, zip(*frames, strict=True))
    heads, size = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 140))
    out_size = data.draw(st.just(size) | st.integers(1, size))
    scale = data.draw(st.sampled_from([0.1, 1, 4, 25])) / size**0.5
    query = draw_tensor(data, torch.bfloat16, sum(query_lengths), heads, size).tensor
    key, value = (draw_tensor(data, torch.bfloat16, sum(key_lengths), heads, size).tensor for _ in range(2))
    out = draw_tensor(data, torch.bfloat16, len(query), heads, out_size)

    ops.attention(query, key, value, query_lengths, key_lengths, scale, out.tensor)
    value = value[..., :out_size].double()
    moments = exact.attention(query, key, torch.cat([value, value**2], -1), query_lengths, key_lengths, scale)
    mean, mean_square = moments.split(out_size, -1)
    # Weights that are each off by a fraction e move a weighted mean by at most e standard deviations.
    rounding = torch.finfo(torch.bfloat16).eps / 2
    deviation = (mean_square - mean**2).clamp(min=0).sqrt()
    assert ((out.tensor - mean).abs() <= rounding * (mean.abs() + 1.1 * deviation) + 1e-6).all()
    out.assert_gaps_untouched()


@seeded(300)
def test_a_written_tensor_is_refused_exactly_when_it_shares_memory(data):
    memory, addresses = torch.zeros(200), torch.arange(200)
    layouts = []
    for _ in range(2):
        heads, head_stride = data.draw(st.integers(1, 3)), data.draw(st.integers(2, 7))
        row_stride = heads * head_stride + data.draw(st.integers(0, 9))
        layouts.append(((3, heads, 2), (row_stride, head_stride, 1), data.draw(st.integers(0, 20))))
    query, key = (memory.as_strided(*layout) for layout in layouts)
    args = (torch.zeros(3).long(), query, key, torch.ones(1, 2), 2, [], False, None, None, 0.0, 0.0)

    if torch.isin(*(addresses.as_strided(*layout).contiguous() for layout in layouts)).any():
        with refuses("query is written, so it must not share memory with key"):
            ops.mrope_(*args)
    else:
        ops.mrope_(*args)


@each_instruction_set
@seeded(150)
def test_resize_into_patches_is_torchs_resize_exactly(name, data):
    side, merge = data.draw(st.sampled_from([2, 5, 14, 16])), data.draw(st.integers(1, 3))
    down, across = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 3))
    size = (down * merge * side, across * merge * side)
    height, width = (data.draw(st.just(length) | st.integers(1, 40) | st.integers(41, 700)) for length in size)
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 2**16)))
    picture = torch.randint(256, (height, width, data.draw(st.sampled_from([3, 4]))), generator=generator).byte()
    if data.draw(st.booleans()):  # hard edges overshoot
        picture = picture // 128 * 255
    source = scattered(picture.flatten(1), data.draw(gaps)).unflatten(1, picture.shape[1:])
    out = Scattered(torch.zeros(down * across * merge**2, 3, side * side, dtype=torch.uint8), data.draw(gaps))
    axes = [*bicubic_axis(width, size[1]), *bicubic_axis(height, size[0])]
    axes = [one if isinstance(one, int) else scattered(torch.from_numpy(one), 0) for one in axes]
    with using(name):
        ops.resize_into_patches(source, 0, *axes, merge, out.tensor.unflatten(2, (side, side)))

    planes = picture[..., :3].permute(2, 0, 1).contiguous()[None]
    resized = torch.nn.functional.interpolate(planes, size, mode="bicubic", antialias=True)
    patches = resized.view(3, down, merge, side, across, merge, side).permute(1, 4, 2, 5, 0, 3, 6)
    assert torch.equal(out.tensor, patches.reshape(out.tensor.shape))
    out.assert_gaps_untouched()
