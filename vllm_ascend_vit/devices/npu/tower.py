"""torch_npu's kernels for the tower's passes over memory."""

import torch
from torch import Tensor

from vllm_ascend_vit.devices.base import Candidate, TowerSpec


def _rotary_pack(qkv: Tensor, cos_sin: Tensor, out: Tensor) -> None:
    patches, _, heads, size = qkv.shape
    windows, _, _, window_heads, padded = out.shape
    cos, sin = (half.repeat(1, 2).view(1, patches, 1, size) for half in cos_sin.to(qkv.dtype).chunk(2, dim=-1))
    # Q and K go in as one sequence with twice the heads, so the op's batch axis is always 1.
    rotated = torch.ops.npu.npu_rotary_mul(qkv[:, :2].reshape(1, patches, 2 * heads, size), cos, sin)
    rotated = rotated.view(patches, 2, heads, size)
    if padded > size:
        out[..., size:].zero_()
    for window in range(windows):
        first = min(window * heads // windows, heads - window_heads)
        out[window, :, :2, :, :size] = rotated.narrow(2, first, window_heads)
        out[window, :, 2, :, :size] = qkv[:, 2].narrow(1, first, window_heads)


def _add_layer_norm(residual: Tensor, delta: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, _, _, total = torch.ops.npu.npu_add_layer_norm(residual, delta, weight, bias, eps, additional_output=True)
    return normed, total


def _add_rms_norm(residual: Tensor, delta: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, _, total = torch.ops.npu.npu_add_rms_norm(residual, delta, weight, eps)
    return normed, total


def _gelu(x: Tensor) -> Tensor:
    return torch.ops.npu.npu_gelu(x, approximate="tanh")  # npu_fast_gelu is the sigmoid form, which is not Qwen's


def candidates(op: str, spec: TowerSpec) -> list[Candidate]:
    match op:
        case "rotary_pack" if spec.head_size < 896 and 2 * spec.heads < 1000:
            return [Candidate("npu_rotary_mul", _rotary_pack)]
        case "add_layer_norm":
            return [Candidate("npu_add_layer_norm", _add_layer_norm)]
        case "add_rms_norm":
            return [Candidate("npu_add_rms_norm", _add_rms_norm)]
        case "gelu":
            return [Candidate("npu_gelu", _gelu)]
    return []
