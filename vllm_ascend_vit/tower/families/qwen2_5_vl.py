"""Qwen2.5-VL's tower: RMSNorm, a gated MLP and no position table. Its shape says which blocks have windows."""

from typing import Any

from vllm_ascend_vit.planning.shape import VisionShape
from vllm_ascend_vit.tower.families.layers import linear, rms_norm
from vllm_ascend_vit.tower.forward import Setup
from vllm_ascend_vit.tower.parts import Block, Parts, Tap
from vllm_ascend_vit.tower.pixels import embed_pixels

FLOAT_WEIGHT = "merger.ln_q.weight"


def describe(visual: Any, shape: VisionShape, setup: Setup) -> Parts:
    blocks = [
        Block(
            rms_norm(block.norm1, setup),
            linear(block.attn.qkv),
            linear(block.attn.proj),
            rms_norm(block.norm2, setup),
            block.mlp,
            saturates=index == shape.depth - 1,
        )
        for index, block in enumerate(visual.blocks)
    ]
    merger = Tap(shape.depth - 1, shape.out_size, visual.merger)
    return Parts(embed_pixels(visual, None, shape, setup), blocks, [merger])
