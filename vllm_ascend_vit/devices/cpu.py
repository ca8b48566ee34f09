"""The CPU: our C++ kernels, and oneDNN for the layers whose weights we own."""

import ctypes
import platform
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from vllm_ascend_vit.devices.base import Candidate, Device, Lengths, MropeSpec, TowerSpec, listed

_ops = torch.ops.vllm_ascend_vit_cpu
_X86 = platform.machine() == "x86_64"

# oneDNN's names for transformers' activations.
_EPILOGUES: dict[str | None, tuple[str, list[float], str]] = {
    None: ("none", [], ""),
    "gelu": ("gelu", [], "none"),
    "gelu_pytorch_tanh": ("gelu", [], "tanh"),
    "silu": ("swish", [], ""),
}


def _instruction_sets() -> list[str]:
    """Best first. The library is loaded here and not on import, since an accelerator must work without it."""
    import_module("vllm_ascend_vit._C")
    return _ops.instruction_sets()


def _known_instruction_sets() -> list[str]:
    try:
        return _instruction_sets()
    except ImportError:  # the self-check reports it
        return []


def _cpp_candidates(op: str, dtype: torch.dtype) -> list[Candidate]:
    has_bf16 = "avx512_bf16" in _instruction_sets()
    kernels: dict[str, Callable[..., Any]] = {
        "mrope": _mrope,
        "rotary_pack": _ops.rotary_pack.default,
        "add_layer_norm": _add_layer_norm,
        "add_rms_norm": _add_rms_norm,
        "gelu": _gelu,
    }
    if dtype == torch.bfloat16 and has_bf16:
        kernels["attention"] = _attention
    return [Candidate("cpp", kernels[op], ours=True)] if op in kernels else []


def _mrope(positions: Tensor, query: Tensor, key: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    *arguments, in_place = options
    if not in_place:
        return _ops.mrope.default(positions, query, key, *arguments)
    _ops.mrope_.default(positions, query, key, *arguments)
    return query, key


def _add_layer_norm(residual: Tensor, delta: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _ops.add_layer_norm.default(residual, delta, weight, bias, eps), residual


def _add_rms_norm(residual: Tensor, delta: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _ops.add_rms_norm.default(residual, delta, weight, eps), residual


def _gelu(x: Tensor) -> Tensor:
    _ops.gelu_.default(x)
    return x


def _attention(query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, scale: float, out: Tensor) -> None:
    _ops.attention.default(query, key, value, lengths.queries, lengths.keys, scale, out)


def _resident_peak() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


class PackedLinear(nn.Module):
    """A linear layer with its weight in oneDNN's blocked layout, and bias and activation in the matmul's epilogue."""

    def __init__(self, linear: nn.Linear, activation: str | None, rows: int) -> None:
        super().__init__()
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), rows)
        self.bias = linear.bias
        self.epilogue = _EPILOGUES[activation]

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, self.packed_weight, self.bias, *self.epilogue)


class Cpu(Device):
    type = "cpu"
    collective_backend = "gloo"
    # Keeps every temporary small enough for malloc to reuse; larger ones are mapped afresh and fault in each layer.
    row_tile = 768
    chunk_tile = 8
    timing_rows = 384
    synchronous = True
    needs_fused_attention = False
    native_reduce_scatter = False  # gloo all-reduces a copy of the input and keeps a slice

    def count(self) -> None:
        return None

    def claim(self, local_rank: int, local_ranks: int) -> torch.device:
        process = psutil.Process()
        cores = process.cpu_affinity()
        each = len(cores) // local_ranks
        if each:
            process.cpu_affinity(cores[local_rank * each : (local_rank + 1) * each])
        torch.set_num_threads(max(1, min(each, torch.get_num_threads())))
        return torch.device("cpu")

    def name(self) -> str:
        return f"{platform.machine()} CPU ({next(iter(_known_instruction_sets()), 'without our C++')})"

    def watch_memory(self) -> Callable[[], int]:
        ctypes.CDLL(None).malloc_trim(0)  # freed memory that is still resident would hide new use
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _resident_peak()
        return lambda: _resident_peak() - before

    def profile_name(self) -> str:
        return "cpu"

    def tower_candidates(self, op: str, spec: TowerSpec) -> list[Candidate]:
        return listed("cpp", partial(_cpp_candidates, op, spec.dtype))

    def mrope_candidates(self, spec: MropeSpec) -> list[Candidate]:
        return listed("cpp", partial(_cpp_candidates, "mrope", spec.dtype))

    def emulates(self, dtype: torch.dtype) -> bool:
        if dtype == torch.bfloat16:
            # oneDNN also claims bfloat16 on the first CPUs with AVX-512, where it converts every operand.
            has_instructions = not _X86 or "avx512_bf16" in _known_instruction_sets()
            return not (has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported())
        return dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported()

    def pack_linear(self, linear: nn.Linear, activation: str | None) -> nn.Module | None:
        native = _X86 and linear.weight.dtype == torch.bfloat16 and not self.emulates(torch.bfloat16)
        if native and activation in _EPILOGUES:
            return PackedLinear(linear, activation, self.row_tile)
        return None
