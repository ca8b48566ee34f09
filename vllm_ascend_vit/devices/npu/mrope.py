"""The mrope kernels of torch_npu and of vllm-ascend."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ascend_vit.devices.base import Candidate, MropeSpec

NPU_MROPE_SECTIONS = ((16, 24, 24), (24, 20, 20), (8, 12, 12))
VLLM_ASCEND_OP = "triton_split_qkv_rmsnorm_mrope"


def _inside(positions: Tensor, table: Tensor) -> Tensor:
    return positions.clamp(0, len(table) - 1).contiguous()


def _by_head(x: Tensor, head_size: int) -> Tensor:
    return x if x.ndim == 3 else x.unflatten(1, (-1, head_size))


def _npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    sections: Sequence[int],
    interleaved: bool,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    norm_weight_offset: float,
    eps: float,
    in_place: bool,
) -> tuple[Tensor, Tensor]:
    def prepare(x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is not None:
            scale = weight + norm_weight_offset if norm_weight_offset else weight
            x = torch.ops.npu.npu_rms_norm(_by_head(x, head_size), scale.to(x.dtype), eps)[0]
        return x.flatten(1).contiguous()

    multimodal = positions.ndim == 2
    rotated_query, rotated_key = torch.ops.npu.npu_mrope(
        _inside(positions, cos_sin_cache),
        prepare(query, q_norm_weight),
        prepare(key, k_norm_weight),
        cos_sin_cache,
        head_size,
        mrope_section=list(sections) if multimodal else [0, 0, 0],
        rotary_mode="half",
        cache_mode="interleave" if multimodal and interleaved else "default",
    )
    return rotated_query.view(query.shape), rotated_key.view(key.shape)


def _as_qkv(query: Tensor, key: Tensor) -> tuple[Tensor, bool]:
    """Dense rows of Q, K and V, and whether a gate follows each head of Q. Both inputs are [tokens, heads, size].

    That is the projection that `query` and `key` were cut from, or else a copy with K as V.
    """
    tokens, heads, size = query.shape
    head_stride = query.stride(1)
    width = heads * head_stride + 2 * key.shape[1] * size
    if (
        head_stride in (size, 2 * size)
        and query.stride(0) == width
        and key.stride() == (width, size, 1)
        and key.data_ptr() == query.data_ptr() + heads * head_stride * query.itemsize
        and (query.storage_offset() + tokens * width) * query.itemsize <= query.untyped_storage().nbytes()
    ):
        return query.as_strided((tokens, width), (width, 1)), head_stride > size
    return torch.cat([query, key, key], dim=1).flatten(1), False


def _vllm_ascend_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    sections: Sequence[int],
    interleaved: bool,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    norm_weight_offset: float,
    eps: float,
    in_place: bool,
) -> tuple[Tensor, Tensor]:
    assert q_norm_weight is not None and k_norm_weight is not None  # or it is not offered
    q, k = _by_head(query, head_size), _by_head(key, head_size)
    qkv, gated = _as_qkv(q, k)
    q_weight, k_weight = (
        weight.float() + norm_weight_offset if norm_weight_offset else weight.contiguous()
        for weight in (q_norm_weight, k_norm_weight)
    )
    rotated_query, rotated_key, _, _ = getattr(torch.ops.vllm, VLLM_ASCEND_OP)(
        qkv=qkv,
        q_weight=q_weight,
        k_weight=k_weight,
        cos_sin=cos_sin_cache[_inside(positions.expand(3, -1), cos_sin_cache)],
        num_q_heads=q.shape[1],
        num_kv_heads=k.shape[1],
        head_size=head_size,
        eps=eps,
        mrope_section=list(sections),
        is_interleaved=interleaved,
        rope_dim=cos_sin_cache.shape[1],
        has_gate=gated,
    )
    return rotated_query.view(query.shape), rotated_key.view(key.shape)


def candidates(spec: MropeSpec) -> list[Candidate]:
    if spec.table_dtype != spec.dtype:
        return []
    offered = []
    if (spec.sections in NPU_MROPE_SECTIONS or not spec.sections) and spec.rotary_size % 32 == 0:
        offered.append(Candidate("npu_mrope", _npu_mrope))
    # vllm-ascend registers its op when a worker starts.
    if spec.query_normed and spec.key_normed and spec.sections and hasattr(torch.ops.vllm, VLLM_ASCEND_OP):
        offered.append(Candidate(VLLM_ASCEND_OP, _vllm_ascend_mrope))
    return offered
