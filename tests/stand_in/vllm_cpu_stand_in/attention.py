"""Paged attention. Each cache is [blocks, kv heads, block size, head size]."""

from itertools import pairwise

import torch
from torch.nn import functional as F

__all__ = ["cpu_attention_with_kv_cache", "cpu_attn_get_scheduler_metadata", "cpu_attn_reshape_and_cache"]


def cpu_attn_get_scheduler_metadata(*args, **kwargs):
    """The C++ kernel's division of work among threads, which PyTorch does by itself."""
    return torch.empty(0)


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slot_mapping, *args, **kwargs):
    (tokens,) = (slot_mapping[: len(key)] >= 0).nonzero(as_tuple=True)  # padding has a negative slot
    slots, block_size = slot_mapping[tokens], key_cache.shape[2]
    key_cache[slots // block_size, :, slots % block_size] = key[tokens]
    value_cache[slots // block_size, :, slots % block_size] = value[tokens]


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, causal, block_table, **options
):
    _require_plain_attention(causal, key_cache.dtype == query.dtype, **options)
    for (start, end), length, blocks in zip(
        pairwise(query_start_loc.tolist()), seq_lens.tolist(), block_table, strict=False
    ):
        if start < end:
            keys, values = _read(key_cache, blocks, length), _read(value_cache, blocks, length)
            output[start:end] = _attend(query[start:end].transpose(0, 1), keys, values, scale).transpose(0, 1)


def _require_plain_attention(causal, same_dtype, *, alibi_slopes, sliding_window, softcap, s_aux, **ignored):
    unsupported = {
        "non-causal attention": not causal,
        "a quantised KV cache": not same_dtype,
        "ALiBi": alibi_slopes is not None,
        "sliding windows": sliding_window not in (None, -1, (-1, -1)),
        "soft caps": bool(softcap),
        "attention sinks": s_aux is not None,
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise NotImplementedError(f"The CPU stand-in does not support {feature}")


def _read(cache, blocks, length):
    """One request's keys or values, [kv heads, length, head size]."""
    used = blocks[: -(-length // cache.shape[2])]
    return cache[used].transpose(0, 1).flatten(1, 2)[:, :length]


def _attend(query, keys, values, scale):
    """Causal attention of a request's newest tokens. Only a prefill that resumes pays for an explicit mask."""
    new, total = query.shape[1], keys.shape[1]
    mask = torch.ones(new, total, dtype=torch.bool).tril(total - new) if 1 < new < total else None
    return F.scaled_dot_product_attention(
        query[None], keys[None], values[None], mask, is_causal=new == total, scale=scale, enable_gqa=True
    )[0]
