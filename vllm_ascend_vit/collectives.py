"""Moving rows and heads between ranks. `group=None` is one rank.

The public functions are differentiable. Their gradients are those of the sum of all ranks' losses.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_ascend_vit.devices import device_for

__all__ = ["all_to_all_3d", "all_to_all_4d", "gather_and_unpad", "pad_and_shard"]

# Newer torch warns on the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class _Move(torch.autograd.Function):
    """A collective is linear in all ranks' tensors together, so its backward pass is its transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, move: Callable[[Tensor], Tensor], transpose: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.way_back = transpose, move
        return move(x).detach()  # were it a view, the caller could not change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(gradient, *ctx.way_back), None, None


def rank_and_size(group: ProcessGroup | None) -> tuple[int, int]:
    if group is None:
        return 0, 1
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("this process is not a member of the group")
    return rank, dist.get_world_size(group)


def _start_all_to_all(
    group: ProcessGroup, receive: Tensor, send: Tensor, sizes_in: list[int] | None, sizes_out: list[int] | None
) -> dist.Work:
    work = dist.all_to_all_single(receive, send, sizes_in, sizes_out, group=group, async_op=True)
    assert work is not None
    return work


def start_exchange(
    send: Tensor, receive: Tensor, send_sizes: list[int], receive_sizes: list[int], group: ProcessGroup | None
) -> Callable[[], object]:
    """Start an all-to-all between contiguous buffers, with sizes in elements. Call the result before reading.

    Each message's size must be a number of its sender's times a number of its receiver's, such as rows times heads.
    Then one rank's sizes are all equal only if every rank's are, and all ranks make the same kind of call.
    """
    send, receive = send.view(-1), receive.view(-1)
    if group is None:
        return lambda: receive.copy_(send)

    # Given sizes, even equal ones, HCCL runs AlltoAllV, which can be slow for large messages on Atlas A3.
    if all(send_sizes) and len({*send_sizes, *receive_sizes}) == 1:
        return _start_all_to_all(group, receive, send, None, None).wait

    # HCCL does not promise to take empty messages, so each travels as one element that the receiver drops.
    if not all(send_sizes):
        send = torch.cat([part if len(part) else send.new_zeros(1) for part in send.split(send_sizes)])
    sizes_out, sizes_in = ([max(size, 1) for size in sizes] for sizes in (send_sizes, receive_sizes))
    landing = receive if all(receive_sizes) else receive.new_empty(sum(sizes_in))
    work = _start_all_to_all(group, landing, send, sizes_in, sizes_out)

    def finish() -> None:
        work.wait()
        if landing is not receive and any(receive_sizes):
            torch.cat(
                [part for part, size in zip(landing.split(sizes_in), receive_sizes, strict=True) if size], out=receive
            )

    return finish


def all_to_all_4d(
    x: Tensor,
    is_seq_to_head: bool,
    group: ProcessGroup | None,
    *,
    seq_lens: Sequence[int] | None = None,
    num_heads: int | None = None,
) -> Tensor:
    """[batch, seq / P, heads, dim] to [batch, seq, heads / P, dim], or back.

    For uneven shards, `seq_lens` gives each rank's length and `num_heads` the total; low ranks take the spare heads.
    """
    if x.ndim != 4:
        raise ValueError(f"expected [batch, seq, heads, dim], got shape {list(x.shape)}")
    rank, ranks = rank_and_size(group)
    _, rows, heads, _ = x.shape
    lengths, head_counts = _shard_sizes(rows, heads, is_seq_to_head, ranks, seq_lens, num_heads)
    expected = (lengths[rank], sum(head_counts)) if is_seq_to_head else (sum(lengths), head_counts[rank])
    if (rows, heads) != expected:
        raise ValueError(
            f"rank {rank} holds {rows} rows of {heads} heads, but seq_lens={lengths} and "
            f"num_heads={sum(head_counts)} give it {expected[0]} rows of {expected[1]}"
        )
    swap = partial(_all_to_all, group, lengths, head_counts)
    return _Move.apply(x, partial(swap, is_seq_to_head), partial(swap, not is_seq_to_head))


def _all_to_all(
    group: ProcessGroup | None, lengths: list[int], head_counts: list[int], is_seq_to_head: bool, x: Tensor
) -> Tensor:
    (rank, _), (batch, _, _, dim) = rank_and_size(group), x.shape
    # Rows go first on the wire, so the side that holds all rows needs no copy when the batch is 1.
    x = x.transpose(0, 1)
    by_heads = [lengths[rank] * batch * count * dim for count in head_counts]
    by_rows = [length * batch * head_counts[rank] * dim for length in lengths]
    if is_seq_to_head:
        send, receive = x.new_empty(sum(by_heads)), x.new_empty(sum(lengths), batch, head_counts[rank], dim)
        for message, part in zip(send.split(by_heads), x.split(head_counts, dim=2), strict=True):
            message.view(part.shape).copy_(part)
        start_exchange(send, receive, by_heads, by_rows, group)()
        return receive.transpose(0, 1).contiguous()
    receive = x.new_empty(sum(by_heads))
    start_exchange(x.contiguous(), receive, by_rows, by_heads, group)()
    parts = zip(receive.split(by_heads), head_counts, strict=True)
    return torch.cat([part.view(lengths[rank], batch, count, dim).transpose(0, 1) for part, count in parts], dim=2)


def _shard_sizes(
    rows: int, heads: int, is_seq_to_head: bool, ranks: int, seq_lens: Sequence[int] | None, num_heads: int | None
) -> tuple[list[int], list[int]]:
    """Each rank's rows on one side of the exchange, and its heads on the other."""
    if seq_lens is None:
        if not is_seq_to_head and rows % ranks:
            raise ValueError(f"{rows} rows don't divide by {ranks} ranks: give seq_lens")
        seq_lens = [rows if is_seq_to_head else rows // ranks] * ranks
    elif len(seq_lens) != ranks or min(seq_lens) < 0:
        raise ValueError(f"seq_lens={list(seq_lens)} must give a length for each of {ranks} ranks")
    if num_heads is None:
        if is_seq_to_head and heads % ranks:
            raise ValueError(f"{heads} heads don't divide by {ranks} ranks: give num_heads")
        num_heads = heads if is_seq_to_head else heads * ranks
    each, spare = divmod(num_heads, ranks)
    return list(seq_lens), [each + (rank < spare) for rank in range(ranks)]


def all_to_all_3d(
    x: Tensor,
    is_seq_to_head: bool,
    group: ProcessGroup | None,
    *,
    seq_lens: Sequence[int] | None = None,
    num_heads: int | None = None,
) -> Tensor:
    """`all_to_all_4d` without the batch axis."""
    if x.ndim != 3:
        raise ValueError(f"expected [seq, heads, dim], got shape {list(x.shape)}")
    return all_to_all_4d(x.unsqueeze(0), is_seq_to_head, group, seq_lens=seq_lens, num_heads=num_heads)[0]


def shard_length(rows: int, ranks: int) -> int:
    return (rows + ranks - 1) // ranks


def _split(x: Tensor, length: int, ranks: int) -> list[Tensor]:
    """Each rank's rows, as views with no padding: the last ones may be short or empty."""
    return [x[rank * length : (rank + 1) * length] for rank in range(ranks)]


def _padded(x: Tensor, length: int) -> Tensor:
    return x if len(x) == length else torch.cat([x, x.new_zeros(length - len(x), *x.shape[1:])])


def pad_and_shard(x: Tensor, group: ProcessGroup | None, multiple: int = 1) -> Tensor:
    """This rank's rows of `x`. All shards have one length, a multiple of `multiple`; zeros fill the end."""
    if multiple < 1:
        raise ValueError(f"multiple must be at least 1, got {multiple}")
    rank, ranks = rank_and_size(group)
    length = shard_length(len(x), ranks * multiple) * multiple
    return _padded(_split(x, length, ranks)[rank], length)


def gather_and_unpad(shard: Tensor, length: int, group: ProcessGroup | None) -> Tensor:
    """The first `length` rows of all ranks' equally long shards, in rank order. Backward, a reduce-scatter."""
    _, ranks = rank_and_size(group)
    _check_length(shard, length, ranks)
    if ranks == 1:
        return shard[:length]
    return _Move.apply(shard, partial(_gather, group=group), partial(reduce_scatter, group=group))[:length]


def _gather(shard: Tensor, group: ProcessGroup | None) -> Tensor:
    gathered = shard.new_empty(dist.get_world_size(group) * len(shard), *shard.shape[1:])
    if shard.numel():
        _all_gather(gathered, shard.contiguous(), group=group)
    return gathered


def _check_length(shard: Tensor, length: int, ranks: int) -> None:
    if not 0 <= length <= ranks * len(shard):
        raise ValueError(f"{ranks} shards of {len(shard)} rows cannot give {length} rows")


def reduce_scatter(x: Tensor, group: ProcessGroup | None) -> Tensor:
    """The first half of an all-reduce: `pad_and_shard` of the sum of all ranks' `x`, as a new tensor."""
    rank, ranks = rank_and_size(group)
    if ranks == 1 or not x.numel():
        return pad_and_shard(x, group).clone()
    length = shard_length(len(x), ranks)
    shard = x.new_empty(length, *x.shape[1:])
    if device_for(x.device).native_reduce_scatter:
        _reduce_scatter(shard, _padded(x, ranks * length).contiguous(), group=group)
        return shard

    # On gloo, an all-to-all takes half as long as the same messages sent one by one.
    rows = [len(part) for part in _split(x, length, ranks)]
    own = rows[rank]
    terms = x.new_empty(ranks, own, *x.shape[1:])
    dist.all_to_all_single(terms.flatten(0, 1), x.contiguous(), [own] * ranks, rows, group=group)
    total = torch.add(terms[0], terms[1], out=shard[:own])
    for term in terms[2:]:
        total += term
    shard[own:].zero_()
    return shard


def all_gather(shard: Tensor, length: int, group: ProcessGroup | None) -> Tensor:
    """The second half: `gather_and_unpad`, but like `reduce_scatter` it sends no padding where the device allows."""
    rank, ranks = rank_and_size(group)
    _check_length(shard, length, ranks)
    if ranks == 1:
        return shard[:length]
    if not shard.numel() or device_for(shard.device).native_reduce_scatter:
        return _gather(shard, group)[:length]
    gathered = shard.new_empty(length, *shard.shape[1:])
    rows = [len(part) for part in _split(gathered, len(shard), ranks)]
    own = rows[rank]
    dist.all_to_all_single(gathered, torch.cat([shard[:own]] * ranks), rows, [own] * ranks, group=group)
    return gathered
