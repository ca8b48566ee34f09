"""Attention for one rank's rows of a pass: local for whole frames, between two all-to-alls for shared ones.

Buffers and indices are made once a pass and reused by every block.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_ascend_vit.collectives import rank_and_size, start_exchange
from vllm_ascend_vit.devices.base import Candidate, Lengths, upload
from vllm_ascend_vit.planning import heads
from vllm_ascend_vit.planning.plan import Frame, Pass, cut, padding_is_last
from vllm_ascend_vit.planning.shape import TowerShape
from vllm_ascend_vit.tower.kernels import TowerKernels


class _Call(NamedTuple):
    """The arguments of one attention kernel call."""

    query: Tensor
    key: Tensor
    value: Tensor
    lengths: Lengths
    scale: float
    out: Tensor


class _WholeFrames:
    def __init__(self, frames: Sequence[Frame], kernel: Candidate, out: Tensor) -> None:
        rows, head_count, size = out.shape
        planes = out.new_empty(3, rows, head_count, kernel.padded_head_size or size)
        self.packed = planes.transpose(0, 1).unsqueeze(0)
        lengths = tuple(frame.patches for frame in frames)
        self._kernel = kernel
        self._call = _Call(planes[0], planes[1], planes[2], Lengths(lengths, lengths), size**-0.5, out)

    def attend(self) -> None:
        if len(self._call.out):
            self._kernel.run(*self._call)


class _Gaps:
    """Attention needs the shared frames' rows end to end, but in a padded exchange a short shard leaves a gap."""

    def __init__(self, plan: Pass, device: torch.device) -> None:
        real = np.concatenate(
            [np.arange(rows) < shard for rows, shard in zip(plan.sent_rows, plan.shards, strict=True)]
        )
        self._real_rows = upload(torch.from_numpy(real.nonzero()[0]), device)
        self._fillers = upload(
            torch.from_numpy(np.where(real, real.cumsum() - 1, 0)), device
        )  # padding repeats the first row

    def close(self, sent: Tensor, out: Tensor) -> None:
        torch.index_select(sent, 0, self._real_rows, out=out)

    def open(self, rows: Tensor, out: Tensor) -> None:
        torch.index_select(rows, 0, self._fillers, out=out)


class _SharedFrames:
    def __init__(self, plan: Pass, group: ProcessGroup | None, kernel: Candidate, out: Tensor) -> None:
        rank, ranks = rank_and_size(group)
        _, head_count, size = out.shape
        window = heads.window(head_count, ranks, rank)
        rows, all_rows, head_row = plan.sent_rows[rank], sum(plan.sent_rows), len(window) * size
        self._group, self._kernel, self._out = group, kernel, out
        self._to_each = [rows * head_row] * ranks
        self._from_each = [sent * head_row for sent in plan.sent_rows]

        # Rows of padding travel, but nothing reads them.
        self.packed = out.new_empty(ranks, rows, 3, len(window), size)
        self._received = self._arriving = out.new_empty(all_rows, 3, len(window), size)
        self._attended = self._leaving = out.new_empty(all_rows, len(window), size)
        self._returned = out.new_empty(ranks, rows, len(window), size)
        self._sources = upload(torch.from_numpy(_sources(plan, head_count, rank)), out.device)
        self._gaps = _Gaps(plan, out.device) if plan.padded and not padding_is_last(plan.shards) else None
        if self._gaps:
            self._received = out.new_empty(sum(plan.shards), 3, len(window), size)
            self._attended = out.new_empty(sum(plan.shards), len(window), size)

        self._paddings: list[tuple[Tensor, Tensor]] = []
        self._calls = [
            self._call(plan.shared, piece, window) for piece in heads.pieces(plan.shared, head_count, ranks, rank)
        ]

    def _call(self, shared: Sequence[Frame], piece: heads.Piece, window: range) -> _Call:
        spans = cut(shared, piece.queries.start, piece.queries.stop)
        lengths = Lengths(tuple(s.stop - s.start for s in spans), tuple(s.frame.patches for s in spans))
        first_key = piece.queries.start - spans[0].start
        slots = slice(piece.heads.start - window.start, piece.heads.stop - window.start)
        planes = self._received[first_key : first_key + sum(lengths.keys), :, slots].transpose(0, 1)
        size = planes.shape[-1]
        if self._kernel.padded_head_size:
            padded = planes.new_zeros(*planes.shape[:-1], self._kernel.padded_head_size)
            self._paddings.append((padded[..., :size], planes))
            planes = padded
        query = planes[0, spans[0].start : spans[0].start + len(piece.queries)]
        out = self._attended[piece.queries.start : piece.queries.stop, slots]
        return _Call(query, planes[1], planes[2], lengths, size**-0.5, out)

    def start_sending(self) -> Callable[[], object]:
        to_each, from_each = ([3 * size for size in sizes] for sizes in (self._to_each, self._from_each))
        return start_exchange(self.packed, self._arriving, to_each, from_each, self._group)

    def attend(self) -> None:
        if self._gaps:
            self._gaps.close(self._arriving, self._received)
        for padded, received in self._paddings:
            padded.copy_(received)
        for call in self._calls:
            self._kernel.run(*call)
        if self._gaps:
            self._gaps.open(self._attended, self._leaving)
        start_exchange(self._leaving, self._returned, self._from_each, self._to_each, self._group)()
        if len(self._out):
            torch.index_select(self._returned.flatten(0, 2), 0, self._sources, out=self._out.flatten(0, 1))


def _sources(plan: Pass, head_count: int, rank: int) -> np.ndarray:
    """For each (row, head) of this rank's shard, its place in the [ranks, rows, window] that comes back."""
    ranks, rows, first_row = len(plan.shards), plan.shards[rank], sum(plan.shards[:rank])
    sources = np.empty((rows, head_count), dtype=np.int64)
    for peer in range(ranks):
        window = heads.window(head_count, ranks, peer)
        for piece in heads.pieces(plan.shared, head_count, ranks, peer):
            mine = np.arange(max(piece.queries.start - first_row, 0), min(piece.queries.stop - first_row, rows))
            slots = np.array(piece.heads) - window.start
            places = peer * plan.sent_rows[rank] + mine[:, None]
            sources[mine, piece.heads.start : piece.heads.stop] = places * len(window) + slots
    return sources.ravel()


class PassAttention:
    """`put` each tile's QKV, then `run`. The rank's rows are its shard, then its whole frames."""

    def __init__(
        self,
        shape: TowerShape,
        group: ProcessGroup | None,
        kernels: TowerKernels,
        overlap: bool,
        like: Tensor,
        plan: Pass,
    ) -> None:
        rank, _ = rank_and_size(group)
        self._shard, self._overlap, self._pack = plan.shards[rank], overlap, kernels["rotary_pack"].run
        attention = kernels["attention"]
        self._out = like.new_empty(plan.patches(rank), shape.heads, shape.head_size)
        self._whole = _WholeFrames(plan.whole[rank], attention, self._out[self._shard :])
        self._shared = _SharedFrames(plan, group, attention, self._out[: self._shard]) if plan.shared else None

    def put(self, rows: slice, qkv: Tensor, cos_sin: Tensor) -> None:
        qkv = qkv.unflatten(1, (3, *self._out.shape[1:]))
        shared = min(max(self._shard - rows.start, 0), len(qkv))
        if self._shared and shared:
            self._pack(qkv[:shared], cos_sin[:shared], self._shared.packed[:, rows.start : rows.start + shared])
        if shared < len(qkv):
            whole = slice(rows.start + shared - self._shard, rows.stop - self._shard)
            self._pack(qkv[shared:], cos_sin[shared:], self._whole.packed[:, whole])

    def run(self) -> Tensor:
        """[rows, width], valid until the next call."""
        if self._shared is None:
            self._whole.attend()
        else:
            # Either way whole frames come before the wait: the planner balances the ranks up to that barrier.
            if not self._overlap:
                self._whole.attend()
            finish_sending = self._shared.start_sending()
            if self._overlap:
                self._whole.attend()
            finish_sending()
            self._shared.attend()
        return self._out.flatten(1)
