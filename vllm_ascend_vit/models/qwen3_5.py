"""Qwen3.5, dense and MoE, and the later models on its tower. Their norms' weights are 1 + w."""

from dataclasses import replace

from vllm_ascend_vit.models.family import VISION, Family
from vllm_ascend_vit.models.qwen3_vl import LARGE, SMALL, TOWER, model_type
from vllm_ascend_vit.planning.first_token import LanguageModel

FAMILY = Family(
    towers={VISION: TOWER},
    model_types={
        "qwen3_5": model_type("qwen3_5", "Qwen3_5", "RMSNorm", norm_weight_offset=1.0),
        "qwen3_5_moe": model_type("qwen3_5_moe", "Qwen3_5Moe", "RMSNorm", norm_weight_offset=1.0),
    },
    served_types=("qwen4_exp", "qwen4_moe"),
    architectures=(
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5MoeForConditionalGeneration",
        "Qwen3_5ForSlotDecision",
        "ColQwen3_5",
        "Qwen4ExpForConditionalGeneration",
        "Qwen4MoeForConditionalGeneration",
    ),
    attention_classes=("Qwen3NextAttention",),
    sizes={
        "qwen3.5-0.8b": (replace(SMALL, depth=12, heads=12, mlp_size=3072, out_size=1024, deepstack=()),),
        "qwen3.5-4b": (replace(SMALL, out_size=2560, deepstack=()),),
        "qwen3.5-9b": (replace(LARGE, deepstack=()),),
        "qwen3.5-35b-a3b": (replace(LARGE, out_size=2048, deepstack=()),),
    },
    language_models={
        "qwen3.5-0.8b": LanguageModel(24, 1024, 3584, 8, 2, head_size=256, recurrent_layers=18),
        "qwen3.5-4b": LanguageModel(32, 2560, 9216, 16, 4, head_size=256, recurrent_layers=24),
        "qwen3.5-9b": LanguageModel(32, 4096, 12288, 16, 4, head_size=256, recurrent_layers=24),
        "qwen3.5-35b-a3b": LanguageModel(40, 2048, 9 * 512, 16, 2, head_size=256, recurrent_layers=30),
    },
)
