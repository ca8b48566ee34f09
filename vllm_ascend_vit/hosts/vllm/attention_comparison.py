"""Our norm and mrope beside each attention layer's own: they must match, and be no slower at any size of step."""

from collections.abc import Callable
from copy import copy
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CompilationMode, VllmConfig
from vllm.distributed import get_tp_group

from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.devices.base import MropeSpec
from vllm_ascend_vit.hosts.vllm.attention import attention_layers, forward_arguments, fuse, mrope_obstacle, spec_of
from vllm_ascend_vit.hosts.vllm.consensus import StandAside, from_each_rank, together
from vllm_ascend_vit.hosts.vllm.report import Outcome
from vllm_ascend_vit.ops.mrope import prepare_mrope
from vllm_ascend_vit.ops.selfcheck import TOLERANCES, row_errors
from vllm_ascend_vit.ops.trials import Inputs
from vllm_ascend_vit.settings import settings

_CHECKED_TOKENS = 19
_DECODE_TOKENS = (1, 32)
_TIMED_CALLS = 7


def adopt_mrope(model: nn.Module, vllm_config: VllmConfig, in_time_for_graphs: bool) -> Outcome:
    """Fuse the layers if that is right and pays. Raises `StandAside` on all ranks if it is not right on any."""
    pin, compilation, layers = settings().kernels.get("mrope"), vllm_config.compilation_config, attention_layers(model)
    compiles = compilation.mode != CompilationMode.NONE
    if pin == "stock":
        return Outcome(False, "pinned")
    if not layers:
        return Outcome(False, "this process runs none of Qwen's attention layers")
    if compiles and compilation.backend == "inductor" and not pin:
        # It fuses the norm and rotary with their neighbours, which no timing of eager calls can stand for.
        return Outcome(False, "Inductor compiles it into the graph")

    with together("reading vLLM's attention layers"):
        if compiles and not in_time_for_graphs:
            raise StandAside("the language model may already be compiled")
        if obstacle := mrope_obstacle(layers):
            raise StandAside(obstacle)
        spec, device = spec_of(layers[0]), layers[0].rotary_emb.cos_sin_cache.device
    with together("the self-check", ValueError):  # a bad pin is the user's to correct
        kernel = prepare_mrope(spec, device, get_tp_group().cpu_group).chosen.name
    with together("comparing it with ours"):
        for index, layer in enumerate(layers):
            _require_match(index, layer, spec)
        sizes = [] if pin else [*_DECODE_TOKENS, device_for(device).timing_rows]
        mine = [_race(layers[0], spec, tokens) for tokens in sizes]

    slowest_rank = torch.tensor(from_each_rank(mine), device="cpu").amax(dim=0).tolist() if sizes else []
    for tokens, (stock, ours) in zip(sizes, slowest_rank, strict=True):
        if stock < ours:
            return Outcome(False, f"faster at {tokens} token(s): {stock * 1e6:.0f} us against {ours * 1e6:.0f} us")
    for layer in layers:
        fuse(layer)
    return Outcome(True, f"mrope={kernel}")


def _require_match(index: int, layer: Any, spec: MropeSpec) -> None:
    wanted, got = (torch.cat(step(), dim=1) for step in _steps(layer, spec, _CHECKED_TOKENS))
    error, limit = row_errors(got, wanted.cpu().float()).max().item(), TOLERANCES[spec.dtype]
    if error > limit and wanted.isfinite().all():  # weights that are yet to be loaded may hold anything
        raise StandAside(f"in layer {index} ours differs from vLLM's by {error:.2g}, and rounding explains {limit:g}")


def _race(layer: Any, spec: MropeSpec, tokens: int) -> list[float]:
    """The best seconds of vLLM's layer and of ours, which take turns."""
    synchronize = device_for(layer.rotary_emb.cos_sin_cache.device).synchronize

    def seconds(step: Callable[[], object]) -> float:
        synchronize()
        start = perf_counter()
        step()
        synchronize()
        return perf_counter() - start

    steps = _steps(layer, spec, tokens)
    return [min(turns) for turns in zip(*([*map(seconds, steps)] for _ in range(_TIMED_CALLS)), strict=True)]


def _steps(layer: Any, spec: MropeSpec, tokens: int) -> list[Callable[[], list[Tensor]]]:
    """vLLM's forward pass and ours on the same input, each on a copy of the layer that only normalises and rotates."""
    table = layer.rotary_emb.cos_sin_cache
    inputs, gated = Inputs(table.device), getattr(layer, "attn_output_gate", False)
    positions = inputs.integers(3, tokens, below=len(table))
    qkv = inputs.normal(tokens, layer.q_size * (1 + gated) + 2 * layer.kv_size, dtype=spec.dtype)
    stock, ours = _hollow(layer), _hollow(layer)
    fuse(ours)
    return [partial(_step, one, positions if spec.sections else positions[0], qkv.clone()) for one in (stock, ours)]


def _step(layer: Any, positions: Tensor, qkv: Tensor) -> list[Tensor]:
    """The rotated Q, gated if the layer gates, then K and V."""
    if "output" in layer.forward_arguments:
        result = qkv.new_empty(len(qkv), layer.q_size)
        layer.forward(positions=positions, output=result, hidden_states=qkv)
    else:
        result = layer.forward(positions=positions, hidden_states=qkv)
    return [result, *(x.flatten(1) for x in layer.attn.key_and_value)]


def _hollow(layer: Any) -> Any:
    """The projections and attention may communicate, and need a cache and a step's context."""
    hollow = copy(layer)
    hollow._modules = layer._modules | {"qkv_proj": _NoProjection(), "attn": _NoAttention(), "o_proj": _NoProjection()}
    hollow.forward_arguments = forward_arguments(layer)
    return hollow


class _NoProjection(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return x, None


class _NoAttention(nn.Module):
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        vars(self)["key_and_value"] = key, value
        return query.flatten(1)
