"""Qwen3-VL's tower. transformers and vLLM give its layers the same names."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vllm_ascend_vit.planning.shape import TowerShape
from vllm_ascend_vit.tower.parts import Block, Layer, Parts, Tap

TANH_GELU = "gelu_pytorch_tanh"


def describe(
    visual: Any,
    shape: TowerShape,
    activation: Layer | None,
    normalize: Callable[[Tensor, torch.dtype], Tensor] = Tensor.to,
) -> Parts:
    """`activation` replaces the blocks' own where it is given. `normalize` turns pixels into the tower's dtype."""
    table = visual.pos_embed.weight
    patch_embed = _patch_embed(visual.patch_embed)
    blocks = [
        Block(
            block.norm1,
            _linear(block.attn.qkv),
            _linear(block.attn.proj),
            block.norm2,
            _mlp(block.mlp, activation or block.mlp.act_fn),
        )
        for block in visual.blocks
    ]
    mergers = zip((shape.depth - 1, *shape.deepstack), (visual.merger, *visual.deepstack_merger_list), strict=True)
    taps = [Tap(block, shape.out_size, merger) for block, merger in mergers]
    return Parts(lambda pixels: patch_embed(normalize(pixels, table.dtype)), table, blocks, taps)


def _patch_embed(module: Any) -> Layer:
    """The convolution covers a whole patch, so it is one matmul, unless the host has wrapped or replaced it."""
    convolution = getattr(module, "proj", None)
    if not hasattr(convolution, "kernel_size") or any(module.proj.children()):
        return module
    return lambda pixels: F.linear(pixels, module.proj.weight.flatten(1), module.proj.bias)


def _linear(layer: nn.Module) -> Layer:
    def call(x: Tensor) -> Tensor:
        result = layer(x)
        return result[0] if isinstance(result, tuple) else result  # vLLM's layers also return a spare bias

    return call


def _mlp(mlp: Any, activation: Layer) -> Layer:
    return lambda x: mlp.linear_fc2(activation(mlp.linear_fc1(x)))
