"""Qwen3-ASR. Its encoder, norm and rotary are Qwen3-Omni's, and older transformers has no other classes for them."""

from dataclasses import replace

from vllm_ascend_vit.models.family import AUDIO, Family
from vllm_ascend_vit.models.qwen3_omni import ENCODER, LARGE, THINKER

FAMILY = Family(
    towers={AUDIO: ENCODER},
    # Omni's class reads the configuration too: Qwen3-ASR's own would take defaults for an original checkpoint's fields.
    model_types={
        "qwen3_asr": THINKER._replace(towers={AUDIO: THINKER.towers[AUDIO]}, padded_encoder="Qwen3ASREncoder")
    },
    architectures=(
        "Qwen3ASRForConditionalGeneration",
        "Qwen3ASRRealtimeGeneration",
        "Qwen3ASRForcedAlignerForTokenClassification",
    ),
    attention_classes=("Qwen3Attention",),
    sizes={
        "qwen3-asr-1.7b": (replace(LARGE, depth=24, heads=16, mlp_size=4096),),
        "qwen3-asr-0.6b": (replace(LARGE, depth=18, heads=14, mlp_size=3584, out_size=1024),),
    },
    language_models={},
)
