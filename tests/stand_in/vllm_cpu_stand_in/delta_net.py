"""The gated delta net of Qwen3.5, a token at a time. vLLM's own CPU form is C++, and for bfloat16 only."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

__all__ = ["cpu_gdn_attention_core"]


def cpu_gdn_attention_core(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType
) -> None:
    """vLLM makes an operator of this function, and reads the schema from its annotations."""
    context = get_forward_context()
    if context.attn_metadata is None:  # a profiling run, which has no states
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    step = context.attn_metadata[layer.prefix]
    if step.spec_sequence_masks is not None:
        raise NotImplementedError("The CPU stand-in does not support speculative decoding")

    histories, memories = layer.kv_cache
    histories = histories if is_conv_state_dim_first() else histories.mT
    strength = b.float().sigmoid()
    decay = (-layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias)).exp()
    for request, (start, end) in enumerate(pairwise(step.non_spec_query_start_loc.tolist())):
        if start == end:
            continue
        tokens, slot = slice(start, end), int(step.non_spec_state_indices_tensor[request])
        if request >= step.num_decodes and not step.has_initial_state[request]:
            histories[slot], memories[slot] = 0, 0
        heads = _split_heads(layer, _convolve(mixed_qkv[tokens], layer.conv1d, histories[slot]))
        core_attn_out[tokens] = _recall(*heads, strength[tokens], decay[tokens], memories[slot])


def _convolve(x, convolution, history):
    """A causal convolution of each channel, then SiLU. `history` is [channels, width - 1], and is updated."""
    padded = torch.cat([history, x.T], dim=1)
    history.copy_(padded[:, len(x) :])
    weight = convolution.weight.view(len(padded), 1, -1)
    return F.silu(F.conv1d(padded, weight, convolution.bias, groups=len(padded))).T.float()


def _split_heads(layer, qkv):
    """Q, K and V as [tokens, value heads, size]. Q and K have unit length, and neighbouring heads share them."""
    keys, values = layer.key_dim // layer.tp_size, layer.value_dim // layer.tp_size
    query, key, value = qkv.split([keys, keys, values], dim=1)

    def unit_heads(x):
        x = x.unflatten(1, (-1, layer.head_k_dim))
        x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return x.repeat_interleave(layer.num_v_heads // layer.num_k_heads, dim=1)

    return unit_heads(query) * layer.head_k_dim**-0.5, unit_heads(key), value.unflatten(1, (-1, layer.head_v_dim))


def _recall(query, key, value, strength, decay, stored):
    """The delta rule. `stored` maps keys to values, [heads, value size, key size], and is updated."""
    memory, recalled = stored.float(), torch.empty_like(value)
    for token in range(len(value)):
        memory = memory * decay[token, :, None, None]
        error = value[token] - torch.einsum("hvk,hk->hv", memory, key[token])
        memory = memory + torch.einsum("h,hv,hk->hvk", strength[token], error, key[token])
        recalled[token] = torch.einsum("hvk,hk->hv", memory, query[token])
    stored.copy_(memory)
    return recalled
