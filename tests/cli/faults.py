"""Faults to put into our code inside a rank. Each lies beyond the kernels' self-check, and lasts as long as the rank.

Where it can, a fault starts in the middle of the tower, so that naming the first block would be wrong.
"""

from dataclasses import replace
from functools import wraps
from importlib import import_module
from itertools import count

import torch
import torch.nn.functional as F

from vllm_ascend_vit.devices.base import Lengths
from vllm_ascend_vit.hosts.transformers import adapter
from vllm_ascend_vit.tower import forward
from vllm_ascend_vit.tower.attention import PassAttention, _SharedFrames


def _around(owner, name):
    """Replace an attribute by the decorated function, which gets the original first."""
    original = getattr(owner, name)
    return lambda change: setattr(owner, name, wraps(original)(lambda *given: change(original, *given)))


def _next_block(of_a_pass):
    return next(vars(of_a_pass).setdefault("blocks", count()))


def shuffle_heads_after_the_exchange(rank):
    @_around(_SharedFrames, "attend")
    def _(attend, self):
        attend(self)
        if _next_block(self) >= 1:
            self._out.copy_(self._out.unflatten(1, (rank.count, -1)).transpose(1, 2).flatten(1, 2))


def gather_shards_out_of_order(rank):
    @_around(forward, "gather_and_unpad")
    def _(gather, shard, *rest):
        return gather(shard, *rest).roll(len(shard), 0)


def let_padding_into_attention(rank):
    """Each shared frame is padded with zeros to a whole number of tokens a rank."""

    def padded(call):
        extra = [-keys % (4 * rank.count) for keys in call.lengths.keys]
        key, value = (
            torch.cat([F.pad(x, (0, 0, 0, 0, 0, n)) for x, n in zip(rows.split(call.lengths.keys), extra, strict=True)])
            for rows in (call.key, call.value)
        )
        keys = tuple(map(sum, zip(call.lengths.keys, extra, strict=True)))
        return call._replace(key=key, value=value, lengths=Lengths(call.lengths.queries, keys))

    @_around(_SharedFrames, "attend")
    def _(attend, self):
        if _next_block(self) == 2:
            self._calls = list(map(padded, self._calls))
        attend(self)


def read_only_the_time_row(rank):
    @_around(import_module("vllm_ascend_vit.ops.mrope"), "select")
    def _(select, *arguments):
        selection = select(*arguments)
        run = selection.chosen.run
        wrong = replace(selection.chosen, run=lambda positions, *rest: run(torch.atleast_2d(positions)[0], *rest))
        return replace(selection, chosen=wrong)


def drop_the_towers_rotary(rank):
    @_around(PassAttention, "put")
    def _(put, self, rows, qkv, cos_sin):
        cos, sin = cos_sin.chunk(2, dim=1)
        put(self, rows, qkv, torch.cat([torch.ones_like(cos), torch.zeros_like(sin)], dim=1))


def drop_deepstack(rank):
    @_around(adapter, "describe")
    def _(describe, *arguments):
        parts = describe(*arguments)
        merger, *deepstack = parts.taps
        dropped = [tap._replace(read=lambda patches: patches.new_zeros(())) for tap in deepstack]
        return parts._replace(taps=[merger, *dropped])


def spoil_the_last_ranks_copy(rank):
    @_around(forward, "gather_and_unpad")
    def _(gather, *arguments):
        return gather(*arguments) * (torch.nan if rank.index == rank.count - 1 else 1)
