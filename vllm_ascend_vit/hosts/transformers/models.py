"""The models that we support, by the names of their classes in transformers."""

from importlib import import_module
from typing import Any, NamedTuple

VISION, AUDIO = "visual", "audio_tower"
"""A model's attribute for each tower, in both hosts and in its checkpoint."""


class ModelType(NamedTuple):
    module: str
    towers: dict[str, str]
    rotary: str
    """The language model's."""
    qk_norm: str | None
    norm_weight_offset: float = 0.0
    interleaved: bool = True
    sizes_video_as_a_whole: bool = True
    """Whether the pixel budget is for a whole video, not for each frame."""

    def load(self, name: str) -> Any:
        return getattr(import_module(f"transformers.models.{self.module}.modeling_{self.module}"), name)


_OMNI = ModelType(
    "qwen3_omni_moe",
    {VISION: "Qwen3OmniMoeVisionEncoder", AUDIO: "Qwen3OmniMoeAudioEncoder"},
    "Qwen3OmniMoeThinkerTextRotaryEmbedding",
    "Qwen3OmniMoeThinkerTextRMSNorm",
    sizes_video_as_a_whole=False,
)


def _like_qwen3_vl(module: str, prefix: str, norm: str, norm_weight_offset: float = 0.0) -> ModelType:
    towers = {VISION: f"{prefix}VisionModel"}
    return ModelType(module, towers, f"{prefix}TextRotaryEmbedding", prefix + norm, norm_weight_offset)


MODEL_TYPES = {
    "qwen3_vl": _like_qwen3_vl("qwen3_vl", "Qwen3VL", "TextRMSNorm"),
    "qwen3_vl_moe": _like_qwen3_vl("qwen3_vl_moe", "Qwen3VLMoe", "TextRMSNorm"),
    "qwen3_5": _like_qwen3_vl("qwen3_5", "Qwen3_5", "RMSNorm", norm_weight_offset=1.0),
    "qwen3_5_moe": _like_qwen3_vl("qwen3_5_moe", "Qwen3_5Moe", "RMSNorm", norm_weight_offset=1.0),
    "qwen2_5_vl": ModelType(
        "qwen2_5_vl",
        {VISION: "Qwen2_5_VisionTransformerPretrainedModel"},
        "Qwen2_5_VLRotaryEmbedding",
        qk_norm=None,
        interleaved=False,
        sizes_video_as_a_whole=False,
    ),
    "qwen3_omni_moe": _OMNI,
    "qwen3_omni_moe_thinker": _OMNI,
    # Its encoder, norm and rotary are Omni's, and older transformers has no other classes for them.
    "qwen3_asr": _OMNI._replace(towers={AUDIO: _OMNI.towers[AUDIO]}),
}

# transformers' own form of Qwen3-ASR's encoder takes padded features, and leaves the projector to its model.
ASR_ENCODER = "Qwen3ASREncoder"
