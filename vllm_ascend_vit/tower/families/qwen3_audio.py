"""The audio encoder of Qwen3-Omni and Qwen3-ASR."""

from typing import Any

import torch

from vllm_ascend_vit.planning.shape import AudioShape
from vllm_ascend_vit.tower.families.layers import layer_norm, linear, mlp
from vllm_ascend_vit.tower.forward import Setup
from vllm_ascend_vit.tower.parts import Block, Layer, Parts, Tap
from vllm_ascend_vit.tower.spectrogram import embed_spectrogram

FLOAT_WEIGHT = "conv2d1.weight"


def describe(encoder: Any, shape: AudioShape, setup: Setup) -> Parts:
    blocks = [
        Block(
            layer_norm(layer.self_attn_layer_norm, setup),
            _qkv(layer.self_attn),
            linear(layer.self_attn.out_proj),
            layer_norm(layer.final_layer_norm, setup),
            mlp(layer.fc1, layer.activation_fn, layer.fc2, setup),
            saturates=True,
        )
        for layer in encoder.layers
    ]
    if hasattr(encoder, "proj1"):
        project = mlp(encoder.proj1, encoder.act, encoder.proj2, setup)
        tap = Tap(shape.depth - 1, shape.out_size, lambda patches: project(encoder.ln_post(patches)))
    else:  # transformers' Qwen3-ASR keeps the projector outside the encoder
        tap = Tap(shape.depth - 1, shape.width, encoder.ln_post)
    return Parts(embed_spectrogram(encoder, shape, setup), blocks, [tap])


def _qkv(attention: Any) -> Layer:
    if hasattr(attention, "q_proj"):
        return lambda x: torch.cat([attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)], dim=1)
    return linear(getattr(attention, "qkv_proj", None) or attention.qkv)  # vLLM 0.23 has the second name
