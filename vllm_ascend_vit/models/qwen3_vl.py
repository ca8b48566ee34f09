"""Qwen3-VL, dense and MoE. Qwen3.5 has its tower without deepstack, and Qwen3-Omni with other names for the mergers."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm_ascend_vit.models.family import VISION, Family, ModelType, TowerKind
from vllm_ascend_vit.planning.first_token import LanguageModel
from vllm_ascend_vit.planning.shape import VisionShape
from vllm_ascend_vit.tower.parts import Block, Parts, Tap

if TYPE_CHECKING:
    from vllm_ascend_vit.tower.layers import Layers

# The fields of a shape that the configuration holds as they are, and their names there.
_FIELDS = {
    "depth": "depth",
    "heads": "num_heads",
    "mlp_size": "intermediate_size",
    "out_size": "out_hidden_size",
    "activation": "hidden_act",
    "patch_size": "patch_size",
    "temporal_patch_size": "temporal_patch_size",
    "channels": "in_channels",
    "merge_size": "spatial_merge_size",
}


def shape_of(config: Any) -> VisionShape:
    return VisionShape(
        family="qwen3_vl",
        head_size=config.hidden_size // config.num_heads,
        deepstack=tuple(getattr(config, "deepstack_visual_indexes", None) or ()),
        rotary_base=(getattr(config, "rope_parameters", None) or {}).get("rope_theta", VisionShape.rotary_base),
        **{field: getattr(config, name) for field, name in _FIELDS.items()},
    )


def fields_of_blocks(shape: VisionShape) -> dict[str, Any]:
    return {name: getattr(shape, field) for field, name in _FIELDS.items()} | {"hidden_size": shape.width}


def _config_fields(shape: VisionShape) -> dict[str, Any]:
    return fields_of_blocks(shape) | {"deepstack_visual_indexes": list(shape.deepstack)}


def _describe(visual: Any, shape: VisionShape, layers: "Layers") -> Parts:
    table = visual.pos_embed.weight if getattr(visual, "apply_vit_abs_pos_embed", True) else None
    blocks = [
        Block(
            layers.layer_norm(block.norm1),
            layers.linear(block.attn.qkv),
            layers.linear(block.attn.proj),
            layers.layer_norm(block.norm2),
            layers.mlp(block.mlp.linear_fc1, block.mlp.act_fn, block.mlp.linear_fc2),
        )
        for block in visual.blocks
    ]
    deepstack = getattr(visual, "deepstack_merger_list", None) or getattr(visual, "merger_list", ())
    mergers = zip((shape.depth - 1, *shape.deepstack), (visual.merger, *deepstack), strict=True)
    taps = [Tap(block, shape.out_size, merger) for block, merger in mergers]
    return Parts(layers.pixels(visual, table, shape), blocks, taps)


def model_type(module: str, prefix: str, norm: str, norm_weight_offset: float = 0.0) -> ModelType:
    towers = {VISION: f"{prefix}VisionModel"}
    return ModelType(module, towers, f"{prefix}TextRotaryEmbedding", prefix + norm, norm_weight_offset)


TOWER = TowerKind(
    shape_of, _config_fields, _describe, "pos_embed.weight", "linear_fc1", ("qwen3_vl", "Qwen3_VisionTransformer")
)
SMALL = VisionShape(
    family="qwen3_vl", depth=24, heads=16, head_size=64, mlp_size=4096, out_size=2048, deepstack=(5, 11, 17)
)
LARGE = replace(SMALL, depth=27, head_size=72, mlp_size=4304, out_size=4096, deepstack=(8, 16, 24))

FAMILY = Family(
    towers={VISION: TOWER},
    model_types={
        "qwen3_vl": model_type("qwen3_vl", "Qwen3VL", "TextRMSNorm"),
        "qwen3_vl_moe": model_type("qwen3_vl_moe", "Qwen3VLMoe", "TextRMSNorm"),
    },
    architectures=(
        "Qwen3VLForConditionalGeneration",
        "Qwen3VLMoeForConditionalGeneration",
        "Qwen3VLNemotronEmbedModel",
        "ColQwen3",
        "OpsColQwen3Model",
    ),
    attention_classes=("Qwen3Attention", "Qwen3MoeAttention"),
    sizes={
        "qwen3-vl-2b": (SMALL,),
        "qwen3-vl-4b": (replace(SMALL, out_size=2560),),
        "qwen3-vl-8b": (LARGE,),
        "qwen3-vl-32b": (replace(LARGE, out_size=5120),),
        "qwen3-vl-30b-a3b": (replace(LARGE, out_size=2048),),
        "qwen3-vl-235b-a22b": (LARGE,),
    },
    language_models={
        "qwen3-vl-2b": LanguageModel(28, 2048, 6144, 16, 8),
        "qwen3-vl-4b": LanguageModel(36, 2560, 9728, 32, 8),
        "qwen3-vl-8b": LanguageModel(36, 4096, 12288, 32, 8),
        "qwen3-vl-32b": LanguageModel(64, 5120, 25600, 64, 8),
        "qwen3-vl-30b-a3b": LanguageModel(48, 2048, 8 * 768, 32, 4),
        "qwen3-vl-235b-a22b": LanguageModel(94, 4096, 8 * 1536, 64, 4),
    },
)
