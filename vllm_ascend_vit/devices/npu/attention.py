"""torch_npu's two variable-length attentions. Both take their lengths from the host."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from vllm_ascend_vit.devices.base import Candidate, Lengths, TowerSpec

# The tighter of the two ops' documented limits on one call.
MAX_FRAMES = 1024
MAX_ROWS = 65536  # also the largest image
MAX_HEADS = 256

INFER_HEAD_SIZES = (64, 128, 192)
FUSION_MAX_HEAD_SIZE = 768


def _fused_infer(q: Tensor, k: Tensor, v: Tensor, query_ends: list[int], key_ends: list[int], scale: float) -> Tensor:
    """The call that vllm-ascend makes for its own tower."""
    return torch.ops.npu.npu_fused_infer_attention_score(
        q,
        k,
        v,
        actual_seq_lengths=query_ends,
        actual_seq_lengths_kv=key_ends,
        num_heads=q.shape[1],
        num_key_value_heads=k.shape[1],
        scale=scale,
        input_layout="TND",
        block_size=128,
    )[0]


def _fusion(q: Tensor, k: Tensor, v: Tensor, query_ends: list[int], key_ends: list[int], scale: float) -> Tensor:
    return torch.ops.npu.npu_fusion_attention(
        q, k, v, q.shape[1], "TND", scale=scale, actual_seq_qlen=query_ends, actual_seq_kvlen=key_ends
    )[0]


def _calls(lengths: Lengths) -> Iterator[tuple[list[int], list[int]]]:
    """Cut the frames into runs that fit one call. Yields where each frame's queries and keys end within its run."""
    query_ends, key_ends = [0], [0]
    for queries, keys in zip(lengths.queries, lengths.keys, strict=True):
        frames = len(query_ends) - 1
        if frames == MAX_FRAMES or (frames and max(query_ends[-1] + queries, key_ends[-1] + keys) > MAX_ROWS):
            yield query_ends[1:], key_ends[1:]
            query_ends, key_ends = [0], [0]
        query_ends.append(query_ends[-1] + queries)
        key_ends.append(key_ends[-1] + keys)
    if lengths.queries:
        yield query_ends[1:], key_ends[1:]


def _attention(
    op: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, scale: float, out: Tensor
) -> None:
    queries = keys = slice(0, 0)
    for query_ends, key_ends in _calls(lengths):
        queries, keys = slice(queries.stop, queries.stop + query_ends[-1]), slice(keys.stop, keys.stop + key_ends[-1])
        out[queries] = op(query[queries], key[keys], value[keys], query_ends, key_ends, scale)[..., : out.shape[-1]]


def candidates(spec: TowerSpec) -> list[Candidate]:
    if spec.heads > MAX_HEADS:
        return []
    offered = []
    padded = next((size for size in INFER_HEAD_SIZES if size >= spec.head_size), None)
    if padded and spec.dtype in (torch.float16, torch.bfloat16):
        run = partial(_attention, _fused_infer)
        offered.append(Candidate("npu_fused_infer_attention_score", run, padded_head_size=padded))
    if spec.head_size <= FUSION_MAX_HEAD_SIZE:
        # No padding, but given strided views the op would copy Q, K and V one by one.
        offered.append(Candidate("npu_fusion_attention", partial(_attention, _fusion), padded_head_size=spec.head_size))
    return offered
