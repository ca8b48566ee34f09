"""The language model's attention layers, with Q/K norm and mrope in one op."""

from functools import cache
from typing import Any

from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding
from vllm.model_executor.models.qwen3 import Qwen3Attention
from vllm.model_executor.models.qwen3_moe import Qwen3MoeAttention

from vllm_ascend_vit.devices.base import MropeSpec
from vllm_ascend_vit.hosts.vllm.obstacles import device_obstacle
from vllm_ascend_vit.ops.mrope import mrope, prepare_mrope


def attention_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, Qwen3Attention | Qwen3MoeAttention)]


def mrope_obstacle(layers: list[Any]) -> str | None:
    """Why vLLM must keep its own rotary, or None."""
    if not layers:
        return "this process runs no language model"
    for layer in layers:
        rotary = layer.rotary_emb
        if not (isinstance(rotary, MRotaryEmbedding) and rotary.mrope_section and rotary.is_neox_style):
            return f"the rotary is a {type(rotary).__name__}, not Qwen's mrope"
        if not getattr(layer, "qk_norm", True):
            return "the attention layers have no Q/K norm"
    return device_obstacle(layers[0].rotary_emb.cos_sin_cache.device)


def fuse_mrope(layers: list[Any]) -> str:
    """Change these instances, since vllm-ascend patches vLLM's classes. Returns the kernel's name."""
    for layer in layers:
        layer.__class__ = _fused(layer.__class__)
    layer, rotary = layers[0], layers[0].rotary_emb
    spec = MropeSpec(
        dtype=rotary.dtype,
        table_dtype=rotary.cos_sin_cache.dtype,
        query_heads=layer.num_heads,
        key_heads=layer.num_kv_heads,
        head_size=layer.head_dim,
        rotary_size=rotary.rotary_dim,
        sections=tuple(rotary.mrope_section),
        interleaved=rotary.mrope_interleaved,
        query_normed=True,
        key_normed=True,
    )
    return prepare_mrope(spec, layer.q_norm.weight.device, get_tp_group().cpu_group).chosen.name


@cache
def _fused(base: Any) -> type:
    return type(base.__name__, (base,), {"forward": _forward, "__module__": __name__})


def _forward(self: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
    qkv, _ = self.qkv_proj(hidden_states)
    query, key, value = qkv.split([self.q_size, self.kv_size, self.kv_size], dim=-1)
    rotary = self.rotary_emb
    # Not in place: mutating two views of qkv makes a compiled graph copy it several times.
    query, key = mrope(
        positions,
        query,
        key,
        rotary.cos_sin_cache,
        self.head_dim,
        rotary.mrope_section,
        rotary.mrope_interleaved,
        q_norm_weight=self.q_norm.weight,
        k_norm_weight=self.k_norm.weight,
        eps=self.q_norm.variance_epsilon,
    )
    output, _ = self.o_proj(self.attn(query, key, value))
    return output
