"""The mrope kernels of torch_npu and of vllm-ascend."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ascend_vit.devices.base import Candidate, MropeSpec

NPU_MROPE_SECTIONS = ((16, 24, 24), (24, 20, 20), (8, 12, 12))
VLLM_ASCEND_OP = "triton_split_qkv_rmsnorm_mrope"


def _inside(positions: Tensor, table: Tensor) -> Tensor:
    return positions.clamp(0, len(table) - 1).contiguous()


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
            heads = x if x.ndim == 3 else x.unflatten(1, (-1, head_size))
            x = torch.ops.npu.npu_rms_norm(heads, scale.to(x.dtype), eps)[0]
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


def _as_qkv(query: Tensor, key: Tensor) -> Tensor:
    """Dense rows of Q, K and V: the projection that `query` and `key` were cut from, or else a copy with K as V."""
    tokens, width = len(query), query.shape[1] + 2 * key.shape[1]
    storage = query.untyped_storage()
    if (
        query.stride() == key.stride() == (width, 1)
        and key.data_ptr() == query.data_ptr() + query.shape[1] * query.itemsize
        and (query.storage_offset() + tokens * width) * query.itemsize <= storage.nbytes()
    ):
        return query.as_strided((tokens, width), (width, 1))
    return torch.cat([query, key, key], dim=1)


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
    q, k = query.flatten(1), key.flatten(1)
    q_weight, k_weight = (
        weight.float() + norm_weight_offset if norm_weight_offset else weight.contiguous()
        for weight in (q_norm_weight, k_norm_weight)
    )
    rotated_query, rotated_key, _, _ = getattr(torch.ops.vllm, VLLM_ASCEND_OP)(
        qkv=_as_qkv(q, k),
        q_weight=q_weight,
        k_weight=k_weight,
        cos_sin=cos_sin_cache[_inside(positions.expand(3, -1), cos_sin_cache)],
        num_q_heads=q.shape[1] // head_size,
        num_kv_heads=k.shape[1] // head_size,
        head_size=head_size,
        eps=eps,
        mrope_section=list(sections),
        is_interleaved=interleaved,
        rope_dim=cos_sin_cache.shape[1],
    )
    return rotated_query.view(query.shape), rotated_key.view(key.shape)


def candidates(spec: MropeSpec) -> list[Candidate]:
    if spec.table_dtype != spec.dtype:
        return []
    offered = []
    if spec.sections in NPU_MROPE_SECTIONS:  # their rotary sizes are the multiples of 32 that the op needs
        offered.append(Candidate("npu_mrope", _npu_mrope))
    # vllm-ascend registers its op when a worker starts.
    if spec.query_normed and spec.key_normed and spec.sections and hasattr(torch.ops.vllm, VLLM_ASCEND_OP):
        offered.append(Candidate(VLLM_ASCEND_OP, _vllm_ascend_mrope))
    return offered
