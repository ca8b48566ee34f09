"""The language model's attention layers, with Q/K norm and mrope in one op."""

from dataclasses import dataclass
from functools import cache
from inspect import signature
from typing import Any

from torch import Tensor, nn

from vllm_ascend_vit.devices.base import MropeSpec
from vllm_ascend_vit.hosts.vllm import probes
from vllm_ascend_vit.hosts.vllm.obstacles import device_obstacle
from vllm_ascend_vit.models import FAMILIES
from vllm_ascend_vit.ops.mrope import mrope

_CLASSES = {name for family in FAMILIES for name in family.attention_classes}


@dataclass(frozen=True)
class _Variant:
    """All that the families' attention layers differ in."""

    sections: tuple[int, ...]
    """Empty where there is one row of positions, as in transformers' own form of Qwen3-ASR."""
    interleaved: bool
    normed: bool
    norm_weight_offset: float
    gated: bool
    """The projection puts a gate for the head's output after each head of Q."""

    @classmethod
    def of(cls, layer: Any) -> "_Variant":
        norm = getattr(layer, "q_norm", None)
        return cls(
            sections=tuple(getattr(layer.rotary_emb, "mrope_section", None) or ()),
            interleaved=getattr(layer.rotary_emb, "mrope_interleaved", False),
            normed=norm is not None,
            norm_weight_offset=1.0 if isinstance(norm, probes.GemmaRMSNorm) else 0.0,
            gated=getattr(layer, "attn_output_gate", False),
        )


def attention_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if any(base.__name__ in _CLASSES for base in type(module).__mro__)]


def forward_arguments(layer: Any) -> tuple[str, ...]:
    return tuple(signature(layer.forward).parameters)


def mrope_obstacle(layers: list[Any]) -> str | None:
    """Why vLLM must keep its own rotary, or None."""
    for layer in layers:
        if type(layer).__name__ not in _CLASSES:
            return f"{type(layer).__name__} has a forward pass of its own"
        if forward_arguments(layer) not in _FORWARDS:
            return f"the forward pass of {type(layer).__name__} takes ({', '.join(forward_arguments(layer))})"
        if getattr(layer, "use_fused_qk_norm_rope_gate", False) or getattr(layer, "use_fused_output_gate", False):
            return "vLLM has fused kernels of its own for gated attention on this device"
        if not _only_reads_its_table(layer.rotary_emb):
            return f"the rotary is a {type(layer.rotary_emb).__name__}, not Qwen's"
    return device_obstacle(layers[0].rotary_emb.cos_sin_cache.device)


def _only_reads_its_table(rotary: Any) -> bool:
    """A subclass that fills the table differently, as YaRN does, or that only brings a vendor's kernel, is fine."""
    known = (probes.MRotaryEmbedding.forward_native, probes.RotaryEmbedding.forward_native)
    return type(rotary).forward_native in known and rotary.is_neox_style


def spec_of(layer: Any) -> MropeSpec:
    rotary, variant = layer.rotary_emb, _Variant.of(layer)
    return MropeSpec(
        dtype=rotary.dtype,
        table_dtype=rotary.cos_sin_cache.dtype,
        query_heads=layer.num_heads,
        key_heads=layer.num_kv_heads,
        head_size=layer.head_dim,
        rotary_size=rotary.rotary_dim,
        sections=variant.sections,
        interleaved=variant.interleaved,
        query_normed=variant.normed,
        key_normed=variant.normed,
    )


def fuse(layer: Any) -> None:
    """Change this instance, since vllm-ascend patches vLLM's classes."""
    layer.mrope_variant = _Variant.of(layer)
    layer.__class__ = _fused(layer.__class__, forward_arguments(layer))


@cache
def _fused(base: Any, arguments: tuple[str, ...]) -> type:
    return type(base.__name__, (base,), {"forward": _FORWARDS[arguments], "__module__": __name__})


def _forward(self: Any, positions: Tensor, hidden_states: Tensor, output: Tensor | None = None) -> Tensor:
    gated = self.mrope_variant.gated
    qkv, _ = self.qkv_proj(hidden_states)
    query, key, value = qkv.split([self.q_size * (1 + gated), self.kv_size, self.kv_size], dim=-1)
    if gated:
        query, gate = query.unflatten(1, (self.num_heads, 2, self.head_dim)).unbind(2)
    query, key = _rotate(self, positions, query, key)
    attended = self.attn(query.flatten(1), key, value)
    if gated:
        attended = attended * gate.sigmoid().flatten(1)
    result, _ = self.o_proj(attended)
    return result if output is None else output.copy_(result)


def _forward_into(self: Any, positions: Tensor, output: Tensor, hidden_states: Tensor) -> Tensor:
    """Qwen3.5's, in older releases."""
    return _forward(self, positions, hidden_states, output)


_FORWARDS: dict[tuple[str, ...], Any] = {
    ("positions", "hidden_states"): _forward,
    ("positions", "hidden_states", "output"): _forward,
    ("positions", "output", "hidden_states"): _forward_into,
}


def _rotate(layer: Any, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    # Not in place: mutating two views of qkv makes a compiled graph copy it several times.
    variant = layer.mrope_variant
    layout = (layer.rotary_emb.cos_sin_cache, layer.head_dim, variant.sections, variant.interleaved)
    if not variant.normed:
        return mrope(positions, query, key, *layout)
    return mrope(
        positions,
        query,
        key,
        *layout,
        q_norm_weight=layer.q_norm.weight,
        k_norm_weight=layer.k_norm.weight,
        norm_weight_offset=variant.norm_weight_offset,
        eps=layer.q_norm.variance_epsilon,
    )
