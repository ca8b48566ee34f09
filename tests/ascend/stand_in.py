"""An NPU made of CPU tensors.

Calls go through the real torch_npu schemas to the functions below, which refuse what Huawei's documentation does
not allow. They are written from that documentation, not from our references, and compute in float64. A function
has no parameter for an option that it doesn't model, so passing one is an error.

One exception: the documentation of npu_fused_infer_attention_score allows the TND layout only in bf16, with 8 to 128
heads of 192. vllm-ascend's own tower goes beyond that, so the limits here are those that the op's errors state.
"""

from functools import cache
from importlib import import_module
from itertools import pairwise

import torch
import torch.nn.functional as F

from vllm_ascend_vit.devices.npu import TILE_ELEMENTS, Npu
from vllm_ascend_vit.devices.triton.launcher import Launcher

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _require_one_dtype(*tensors, among=FLOATS):
    assert tensors[0].dtype in among and all(x.dtype == tensors[0].dtype for x in tensors)


def _rotate(x, cos, sin):
    low, high = x.double().chunk(2, dim=-1)
    return (x.double() * cos + torch.cat([-high, low], dim=-1) * sin).to(x.dtype)


def npu_rotary_mul(x, cos, sin):
    batch, length, heads, size = x.shape
    assert x.numel() and batch < 1000 and heads < 1000 and size < 896 and size % 2 == 0
    assert cos.shape == sin.shape == (1, length, 1, size) and cos.abs().max() <= 1 and sin.abs().max() <= 1
    _require_one_dtype(x, cos, sin)
    return _rotate(x, cos, sin)


def npu_mrope(positions, query, key, table, head_size, *, mrope_section, rotary_mode="half", cache_mode="default"):
    assert query.ndim == key.ndim == table.ndim == 2 and query.shape[1] % head_size == key.shape[1] % head_size == 0
    _require_one_dtype(query, key, table)
    assert positions.dtype in (torch.int32, torch.int64) and positions.shape in ((len(query),), (3, len(query)))
    assert positions.is_contiguous() and ((positions >= 0) & (positions < len(table))).all()
    rotary = table.shape[1]
    assert rotary % 32 == 0 and rotary_mode == "half" and cache_mode in ("default", "interleave")
    rows = table[positions].unflatten(-1, (2, -1))
    if positions.ndim == 1:
        assert mrope_section == [0, 0, 0]
    else:
        assert mrope_section in ([16, 24, 24], [24, 20, 20], [8, 12, 12]) and 2 * sum(mrope_section) == rotary
        if cache_mode == "default":
            rows = torch.cat([part[axis] for axis, part in enumerate(rows.split(mrope_section, dim=-1))], dim=-1)
        else:
            for axis in (1, 2):
                rows[0, ..., axis : 3 * mrope_section[axis] : 3] = rows[axis, ..., axis : 3 * mrope_section[axis] : 3]
            rows = rows[0]
    cos, sin = rows.repeat(1, 1, 2).split(1, dim=1)
    heads = (x.unflatten(1, (-1, head_size)) for x in (query, key))
    return tuple(torch.cat([_rotate(x[..., :rotary], cos, sin), x[..., rotary:]], dim=-1).flatten(1) for x in heads)


def npu_rms_norm(x, gamma, epsilon=1e-6):
    assert gamma.shape == x.shape[-1:] and 2 <= x.ndim <= 8
    _require_one_dtype(x, gamma)
    inverse = (x.double().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * inverse * gamma).to(x.dtype), inverse.float()


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    assert x1.numel() and x1.shape == x2.shape and x1.dtype == x2.dtype
    total = x1 + x2
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_add_layer_norm(x1, x2, gamma, beta, epsilon=1e-5, additional_output=False):
    assert x1.numel() and x1.shape == x2.shape and gamma.shape == beta.shape == x1.shape[-1:]
    _require_one_dtype(x1, x2, gamma, beta)
    total = x1.double() + x2
    normed, mean, inverse = torch.native_layer_norm(total, gamma.shape, gamma.double(), beta.double(), epsilon)
    total = total if additional_output else torch.full_like(total, torch.nan)
    return normed.to(x1.dtype), mean.float(), inverse.float(), total.to(x1.dtype)


def npu_swiglu(x, dim=-1):
    """For vllm-ascend's own Qwen2.5-VL tower."""
    gate, up = x.double().chunk(2, dim)
    return (gate * gate.sigmoid() * up).to(x.dtype)


def npu_gelu(x, *, approximate="none"):
    _require_one_dtype(x)
    return F.gelu(x.double(), approximate=approximate).to(x.dtype)


def varlen_attention(query, key, value, query_offsets, key_offsets, scale):
    """Rows outside the offsets are left NaN."""
    out = torch.full(query.shape, torch.nan, dtype=query.dtype)
    for queries, keys in zip(pairwise(query_offsets), pairwise(key_offsets), strict=True):
        queries, keys = slice(*queries), slice(*keys)
        scores = torch.einsum("qhd,khd->hqk", query[queries].double(), key[keys].double()) * scale
        out[queries] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[keys].double())
    return out


def _tnd_attention(query, key, value, heads, layout, query_ends, key_ends, scale):
    assert layout == "TND" and key.shape == value.shape and len(query_ends) == len(key_ends)
    assert all(ends == sorted(ends) for ends in (query_ends, key_ends))  # running totals, not lengths
    _require_one_dtype(query, key, value)
    assert query.shape[1:] == key.shape[1:] and query.shape[1] == heads <= 256
    assert query_ends[-1] == len(query) > 0 and key_ends[-1] == len(key)
    return varlen_attention(query, key, value, [0, *query_ends], [0, *key_ends], scale)


def npu_fused_infer_attention_score(
    query, key, value, *, actual_seq_lengths, actual_seq_lengths_kv, input_layout, num_heads=1, scale=1.0, **options
):
    assert query.dtype in (torch.float16, torch.bfloat16) and query.shape[2] in (64, 128, 192)
    assert query.is_contiguous() and key.is_contiguous() and value.is_contiguous()
    assert max(len(query), len(key)) <= 65536 and len(actual_seq_lengths) <= 4096
    assert options == {"num_key_value_heads": num_heads, "block_size": 128}  # as vllm-ascend passes them
    ends = (actual_seq_lengths, actual_seq_lengths_kv)
    return _tnd_attention(query, key, value, num_heads, input_layout, *ends, scale), torch.empty(0)


def npu_fusion_attention(query, key, value, heads, layout, *options):
    pse, padding_mask, mask, scale, keep_prob, _, _, _, prefix, query_ends, key_ends = options
    assert pse is padding_mask is mask is prefix is None and keep_prob == 1
    assert query.shape[2] <= 768 and max(len(query), len(key)) <= 2**20 and len(query_ends) <= 1024
    out = _tnd_attention(query, key, value, heads, layout, query_ends, key_ends, scale)
    return out, torch.empty(0), torch.empty(0), torch.empty(0), 0, 0, 0


@cache
def _register():
    import_module("torch_npu")
    library = torch.library.Library("npu", "IMPL")
    for name, function in globals().items():
        if name.startswith("npu_"):
            library.impl(name, function, "CPU")
    return library


class StandInNpu(Npu):
    """Offers exactly the NPU's candidates. Only what asks the driver is replaced."""

    type = "cpu"
    collective_backend = "gloo"
    timing_rows = 16  # interpreted kernels are slow, and their times mean nothing

    def __init__(self, chip="Ascend910B1"):
        self._chip = chip
        _register()

    def is_available(self):
        return True

    def name(self):
        return self._chip

    def launcher(self):
        return Launcher(TILE_ELEMENTS, programs=3)
