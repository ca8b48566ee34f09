import pytest
import torch
import torch.distributed as dist

from tests.support.groups import error_of
from tests.support.observers import Observer
from tests.support.wire import bytes_written
from vllm_ascend_vit.collectives import (
    all_gather,
    all_to_all_3d,
    all_to_all_4d,
    gather_and_unpad,
    pad_and_shard,
    reduce_scatter,
)
from vllm_ascend_vit.devices import DEVICES

RANKS = [1, 2, 3, 4, 8]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def distinct(*shape, dtype):
    """No two elements are equal, even in 16 bits: they are consecutive bit patterns."""
    count = torch.Size(shape).numel()
    assert count < 30000
    return torch.arange(1, count + 1, dtype=torch.int32 if dtype.itemsize == 4 else torch.int16).view(dtype).view(shape)


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(
        *(x.flatten().view(torch.uint8) for x in (a.contiguous(), b.contiguous()))
    )


def exchange(group, function, shards, is_seq_to_head, **options):
    with Observer() as observer:
        result = function(shards[group.rank()], is_seq_to_head, group, **options)
    return result, observer.messages


def check_both_ways(groups, function, whole, lengths, head_counts, **options):
    by_rows, by_heads = whole.split(lengths, dim=-3), whole.split(head_counts, dim=-2)
    # Each direction starts from the truth, so two mistakes cannot cancel.
    for given, wanted, is_seq_to_head in ((by_rows, by_heads, True), (by_heads, by_rows, False)):
        results = groups.run(len(lengths), exchange, function, given, is_seq_to_head, **options)
        for (got, [message]), expected in zip(results, wanted, strict=True):
            assert same_bits(got, expected)
            assert message.smallest_split > 0
            # HCCL has one collective for equal messages and another for sized ones, so all ranks must choose alike.
            assert message.has_sizes != (min(lengths) == max(lengths) > 0 and min(head_counts) == max(head_counts))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize(("function", "batch"), [(all_to_all_4d, (2,)), (all_to_all_3d, ())])
def test_even_shards(groups, function, batch, ranks, dtype):
    whole = distinct(*batch, 3 * ranks, 2 * ranks, 5, dtype=dtype)
    check_both_ways(groups, function, whole, [3] * ranks, [2] * ranks)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("lengths", "head_counts"),
    [
        ([5], [3]),
        ([4, 1], [2, 1]),
        ([2, 7, 3], [6, 5, 5]),
        ([3, 0, 2, 0], [1, 1, 0, 0]),
        ([0, 0], [1, 1]),
        ([3, 0], [1, 0]),
        ([2, 1], [2, 1]),
        ([2, 2], [2, 1]),
        ([1, 2, 3, 4, 0, 1, 2, 3], [3, 3, 3, 3, 2, 2, 2, 2]),
    ],
)
@pytest.mark.parametrize(("function", "batch"), [(all_to_all_4d, (3,)), (all_to_all_3d, ())])
def test_uneven_shards(groups, function, batch, lengths, head_counts, dtype):
    whole = distinct(*batch, sum(lengths), sum(head_counts), 4, dtype=dtype)
    check_both_ways(groups, function, whole, lengths, head_counts, seq_lens=lengths, num_heads=sum(head_counts))


def shard_and_gather(group, x, multiple):
    shard = pad_and_shard(x, group, multiple)
    return shard, gather_and_unpad(shard, len(x), group)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize(("length", "multiple"), [(24, 1), (13, 1), (13, 4), (1, 4), (0, 1)])
def test_pad_shard_and_gather(groups, ranks, length, multiple, dtype):
    x = distinct(length, 3, dtype=dtype)
    shards, gathered = zip(*groups.run(ranks, shard_and_gather, x, multiple), strict=True)
    (shard_length,) = {len(shard) for shard in shards}
    assert shard_length % multiple == 0
    assert length <= shard_length * ranks < length + ranks * multiple
    assert same_bits(torch.cat(shards), torch.cat([x, x.new_zeros(shard_length * ranks - length, 3)]))
    assert all(same_bits(whole, x) for whole in gathered)


def sum_in_halves(group, terms, native):
    """With `native`, through the backend's own collectives, as on an accelerator."""
    term = terms[group.rank()]
    given = term.clone()
    with pytest.MonkeyPatch.context() as patch, torch.autograd.profiler.profile() as profile:
        patch.setattr(DEVICES["cpu"], "native_reduce_scatter", native)
        shard = reduce_scatter(given, group)
        whole = all_gather(shard, len(given), group)
    assert torch.equal(given, term)
    assert not shard.numel() or shard.untyped_storage().data_ptr() != given.untyped_storage().data_ptr()
    return shard, whole, any("reduce_scatter" in event.name for event in profile.function_events)


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("length", [24, 13, 5, 1, 0])
def test_reduce_scatter_and_all_gather_make_a_sum(groups, ranks, length, dtype, native):
    # Small integers add up exactly in any order. Transposed, so that no rank's rows are contiguous.
    terms = torch.randint(-30, 30, (ranks, 3, length), generator=torch.Generator().manual_seed(0)).to(dtype).mT
    shards, wholes, went_native = zip(*groups.run(ranks, sum_in_halves, terms, native), strict=True)
    total = terms.sum(0)
    assert {len(shard) for shard in shards} == {-(-length // ranks)}
    assert torch.equal(torch.cat(shards), torch.cat([total, total.new_zeros(-length % ranks, 3)]))
    assert all(torch.equal(whole, total) for whole in wholes)
    assert set(went_native) == {native and ranks > 1 and length > 0}


def bytes_sent_each_way(group, length):
    x = torch.ones(length, 1024)

    def sent_by(call):
        # A rank also writes to answer its peers, so only counts between two barriers hold all of it.
        before = bytes_written()
        dist.barrier(group)
        call()
        dist.barrier(group)
        return bytes_written() - before

    ours = sent_by(lambda: all_gather(reduce_scatter(x, group), length, group))
    return ours, sent_by(lambda: dist.all_reduce(x, group=group))


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
@pytest.mark.parametrize("length", [48, 49])
def test_the_two_halves_send_no_more_than_an_all_reduce(groups, ranks, length):
    ours, stock = map(sum, zip(*groups.run(ranks, bytes_sent_each_way, length), strict=True))
    row = 1024 * 4
    rows_of_an_ideal_all_reduce = 2 * (ranks - 1) * length
    assert rows_of_an_ideal_all_reduce * row < ours <= stock


def slopes(group, function, inputs):
    """The gradient of the sum of all ranks' losses by this rank's input: from autograd, and by finite differences."""
    x, generator = inputs[group.rank()].clone(), torch.Generator().manual_seed(group.rank())
    weights = torch.randn(function(x, group).shape, dtype=torch.float64, generator=generator)

    def loss(x):
        return function(x.clone(), group).mul_(weights).sin().sum()

    def total_with(rank, index, step):
        moved = x.clone()
        if rank == group.rank():
            moved.view(-1)[index] += step
        total = loss(moved)
        dist.all_reduce(total, group=group)
        return total.item()

    differences = [
        [(total_with(rank, index, 1e-6) - total_with(rank, index, -1e-6)) / 2e-6 for index in range(one.numel())]
        for rank, one in enumerate(inputs)
    ]
    (gradient,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    return gradient.flatten(), torch.tensor(differences[group.rank()], dtype=torch.float64)


UNEVEN = {"seq_lens": [2, 0, 1], "num_heads": 2}


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, g: all_to_all_4d(x, True, g), [(2, 2, 2, 1)] * 2),
        (lambda x, g: all_to_all_4d(x, False, g), [(1, 4, 2, 1)] * 2),
        (lambda x, g: all_to_all_4d(x, True, g), [(1, 2, 2, 1)]),
        (lambda x, g: all_to_all_3d(x, True, g, **UNEVEN), [(2, 2, 2), (0, 2, 2), (1, 2, 2)]),
        (lambda x, g: all_to_all_3d(x, False, g, **UNEVEN), [(3, 1, 2), (3, 1, 2), (3, 0, 2)]),
        (lambda x, g: pad_and_shard(x, g, 2), [(3, 2)] * 3),
        (lambda x, g: gather_and_unpad(x, 3, g), [(2, 2)] * 3),
        (lambda x, g: gather_and_unpad(x, 0, g), [(0, 2)] * 2),
        (lambda x, g: gather_and_unpad(pad_and_shard(x, g).square(), 3, g), [(3, 2)] * 2),
    ],
)
def test_gradients_match_finite_differences(groups, function, shapes):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    for gradient, differences in groups.run(len(shapes), slopes, function, inputs):
        torch.testing.assert_close(gradient, differences)


def curvature(group):
    x = torch.full((2, 2, 1), 1.0 + group.rank(), requires_grad=True)
    loss = gather_and_unpad(all_to_all_3d(x, True, group), 8, group).pow(3).sum()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    return torch.autograd.grad(gradient.sum(), x)[0].unique().item()


def test_second_derivatives(groups):
    assert groups.run(2, curvature) == [2 * 6 * 1, 2 * 6 * 2]  # each of two ranks cubes every value


def test_no_group_is_one_rank():
    x = distinct(2, 5, 3, 4, dtype=torch.float32)
    assert same_bits(all_to_all_4d(x, True, None), x)
    assert same_bits(all_to_all_3d(x[0], False, None), x[0])
    assert same_bits(gather_and_unpad(pad_and_shard(x, None, 4), 2, None), x)
    assert same_bits(all_gather(reduce_scatter(x, None), 2, None), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: all_to_all_4d(torch.ones(4, 4, 2), True, g), "expected [batch, seq, heads, dim]"),
        (lambda g: all_to_all_3d(torch.ones(1, 4, 4, 2), True, g), "expected [seq, heads, dim]"),
        (lambda g: all_to_all_3d(torch.ones(4, 3, 2), True, g), "3 heads don't divide by 2 ranks"),
        (lambda g: all_to_all_3d(torch.ones(5, 2, 2), False, g), "5 rows don't divide by 2 ranks"),
        (lambda g: all_to_all_3d(torch.ones(4, 4, 2), True, g, seq_lens=[4]), "for each of 2 ranks"),
        (lambda g: all_to_all_3d(torch.ones(4, 4, 2), True, g, seq_lens=[9, -1]), "for each of 2 ranks"),
        (lambda g: all_to_all_3d(torch.ones(4, 4, 2), True, g, seq_lens=[3, 5]), "holds 4 rows of 4 heads"),
        (lambda g: all_to_all_3d(torch.ones(4, 4, 2), True, g, num_heads=6), "holds 4 rows of 4 heads"),
        (lambda g: all_to_all_3d(torch.ones(4, 4, 2), False, g, num_heads=5), "holds 4 rows of 4 heads"),
        (lambda g: pad_and_shard(torch.ones(4), g, 0), "multiple must be at least 1"),
        (lambda g: gather_and_unpad(torch.ones(4), 9, g), "cannot give 9 rows"),
        (lambda g: all_gather(torch.ones(4), 9, g), "cannot give 9 rows"),
    ],
)
def test_impossible_shapes_raise_before_any_message(groups, call, message):
    def attempt(group):
        with Observer() as observer:
            return error_of(call, group), observer.messages

    for error, messages in groups.run(2, attempt):
        assert message in error
        assert messages == []
