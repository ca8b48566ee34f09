"""Qwen2.5-VL, whose tower Qwen2.5-Omni has too: RMSNorm, a gated MLP, windows, and no position table."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm_ascend_vit.models import qwen3_vl
from vllm_ascend_vit.models.family import VISION, Family, ModelType, TowerKind
from vllm_ascend_vit.planning.first_token import LanguageModel
from vllm_ascend_vit.planning.shape import VisionShape
from vllm_ascend_vit.tower.parts import Block, Parts, Tap

if TYPE_CHECKING:
    from vllm_ascend_vit.tower.layers import Layers


def _with_windows(shape: VisionShape, full_blocks: list[int], window_pixels: int) -> VisionShape:
    return replace(
        shape,
        family="qwen2_5_vl",
        gated_mlp=True,
        norm_op="add_rms_norm",
        deepstack=(),
        window_blocks=tuple(block for block in range(shape.depth) if block not in full_blocks),
        window_side=window_pixels // shape.patch_size // shape.merge_size * shape.merge_size,
    )


def _shape_of(config: Any) -> VisionShape:
    return _with_windows(qwen3_vl.shape_of(config), config.fullatt_block_indexes, config.window_size)


def _config_fields(shape: VisionShape) -> dict[str, Any]:
    full_blocks = [block for block in range(shape.depth) if block not in shape.window_blocks]
    windows = {"fullatt_block_indexes": full_blocks, "window_size": shape.window_side * shape.patch_size}
    return qwen3_vl.fields_of_blocks(shape) | windows


def _describe(visual: Any, shape: VisionShape, layers: "Layers") -> Parts:
    blocks = [
        Block(
            layers.rms_norm(block.norm1),
            layers.linear(block.attn.qkv),
            layers.linear(block.attn.proj),
            layers.rms_norm(block.norm2),
            block.mlp,
            saturates=index == shape.depth - 1,
        )
        for index, block in enumerate(visual.blocks)
    ]
    return Parts(layers.pixels(visual, None, shape), blocks, [Tap(shape.depth - 1, shape.out_size, visual.merger)])


_VLLM_CLASS = ("qwen2_5_vl", "Qwen2_5_VisionTransformer")
_7B = replace(qwen3_vl.SMALL, depth=32, head_size=80, mlp_size=3420, out_size=3584, activation="silu", patch_size=14)

FAMILY = Family(
    towers={VISION: TowerKind(_shape_of, _config_fields, _describe, "merger.ln_q.weight", "gate_proj", _VLLM_CLASS)},
    model_types={
        "qwen2_5_vl": ModelType(
            "qwen2_5_vl",
            {VISION: "Qwen2_5_VisionTransformerPretrainedModel"},
            "Qwen2_5_VLRotaryEmbedding",
            qk_norm=None,
            interleaved=False,
            video_processor="Qwen2VLVideoProcessor",
        )
    },
    served_types=("qwen2_5_omni",),
    architectures=(
        "Qwen2_5_VLForConditionalGeneration",
        "Qwen2_5OmniModel",
        "Qwen2_5OmniForConditionalGeneration",
        "Qwen2_5OmniThinkerForConditionalGeneration",
    ),
    attention_classes=("Qwen2Attention", "Qwen3Attention"),  # later releases use Qwen3's, without the norms
    sizes={"qwen2.5-vl-7b": (_with_windows(_7B, [7, 15, 23, 31], 112),)},
    language_models={"qwen2.5-vl-7b": LanguageModel(28, 3584, 18944, 28, 4)},
)
