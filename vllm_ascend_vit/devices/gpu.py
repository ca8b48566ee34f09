"""NVIDIA and Intel GPUs: our Triton kernels, and the variable-length attention of torch or of vLLM."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vllm_ascend_vit.devices.base import Candidate, Device, Lengths, MropeSpec, TowerSpec, listed
from vllm_ascend_vit.devices.triton import triton_candidates
from vllm_ascend_vit.devices.triton.launcher import Launcher

# Sixteen elements a thread. The grid is several waves on the largest GPUs, so its tail costs little.
LAUNCHER = Launcher(tile_elements=2048, programs=16384)
MAX_FRAMES = 65535  # FlashAttention puts frames on an axis of the grid that ends here
HOST_FLASH = "flash_attn_varlen_func"


def _torch_flash(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, max_query: int, max_key: int, scale: float
) -> Tensor:
    # The op under torch.nn.attention.varlen, which takes no scale in torch 2.10.
    return torch.ops.aten._flash_attention_forward(
        query, key, value, offsets[0], offsets[1], max_query, max_key, 0.0, False, False, scale=scale
    )[0]


def _varlen_flash(
    function: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    max_query: int,
    max_key: int,
    scale: float,
) -> Tensor:
    lengths = {"max_seqlen_q": max_query, "max_seqlen_k": max_key}
    return function(query, key, value, cu_seqlens_q=offsets[0], cu_seqlens_k=offsets[1], softmax_scale=scale, **lengths)


def _attention(
    flash: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, scale: float, out: Tensor
) -> None:
    offsets = lengths.offsets(query.device)
    start = 0
    for first in range(0, len(lengths.queries), MAX_FRAMES):
        queries, keys = lengths.queries[first : first + MAX_FRAMES], lengths.keys[first : first + MAX_FRAMES]
        result = flash(query, key, value, offsets[:, first : first + MAX_FRAMES + 1], max(queries), max(keys), scale)
        end = start + sum(queries)
        out[start:end] = result[start:end]
        start = end


class Gpu(Device):
    host_flash: Callable[[int], Callable[..., Tensor] | None] = staticmethod(lambda head_size: None)
    """A host sets this, to offer its own `flash_attn_varlen_func`."""

    def flash_candidates(self, head_size: int) -> list[Candidate]:
        def offered() -> list[Candidate]:
            function = self.host_flash(head_size)
            return [Candidate(HOST_FLASH, partial(_attention, partial(_varlen_flash, function)))] if function else []

        return listed(HOST_FLASH, offered)

    def tower_candidates(self, op: str, spec: TowerSpec) -> list[Candidate]:
        if op != "attention":
            return triton_candidates(op, LAUNCHER)
        if spec.dtype not in (torch.float16, torch.bfloat16) or spec.head_size % 8 or spec.head_size > 256:
            return []
        return self.flash_candidates(spec.head_size)

    def mrope_candidates(self, spec: MropeSpec) -> list[Candidate]:
        return triton_candidates("mrope", LAUNCHER)


class Cuda(Gpu):
    type = "cuda"
    collective_backend = "nccl"

    def toolkit(self) -> str:
        return f"CUDA {torch.version.cuda}"

    def use_full_float32(self) -> None:
        torch.backends.cudnn.allow_tf32 = False  # on by default for convolutions

    def flash_candidates(self, head_size: int) -> list[Candidate]:
        own = Candidate("flash_attention_forward", partial(_attention, _torch_flash))
        return [*super().flash_candidates(head_size), own]


class Xpu(Gpu):
    type = "xpu"
    collective_backend = "xccl"
