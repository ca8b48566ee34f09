"""Qwen3-VL's tower, which Qwen3.5 has without deepstack, and Qwen3-Omni with other names for the mergers."""

from typing import Any

from vllm_ascend_vit.planning.shape import VisionShape
from vllm_ascend_vit.tower.families.layers import layer_norm, linear, mlp
from vllm_ascend_vit.tower.forward import Setup
from vllm_ascend_vit.tower.parts import Block, Parts, Tap
from vllm_ascend_vit.tower.pixels import embed_pixels

FLOAT_WEIGHT = "pos_embed.weight"


def describe(visual: Any, shape: VisionShape, setup: Setup) -> Parts:
    table = visual.pos_embed.weight if getattr(visual, "apply_vit_abs_pos_embed", True) else None
    blocks = [
        Block(
            layer_norm(block.norm1, setup),
            linear(block.attn.qkv),
            linear(block.attn.proj),
            layer_norm(block.norm2, setup),
            mlp(block.mlp.linear_fc1, block.mlp.act_fn, block.mlp.linear_fc2, setup),
        )
        for block in visual.blocks
    ]
    deepstack = getattr(visual, "deepstack_merger_list", None) or getattr(visual, "merger_list", ())
    mergers = zip((shape.depth - 1, *shape.deepstack), (visual.merger, *deepstack), strict=True)
    taps = [Tap(block, shape.out_size, merger) for block, merger in mergers]
    return Parts(embed_pixels(visual, table, shape, setup), blocks, taps)
