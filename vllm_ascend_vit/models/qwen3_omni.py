"""Qwen3-Omni's thinker: Qwen3-VL's tower, and an audio encoder that Qwen3-ASR has too."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm_ascend_vit.models import qwen3_vl
from vllm_ascend_vit.models.family import AUDIO, VISION, Family, ModelType, TowerKind
from vllm_ascend_vit.planning.shape import AudioShape
from vllm_ascend_vit.tower.parts import Block, Layer, Parts, Tap

if TYPE_CHECKING:
    from vllm_ascend_vit.tower.layers import Layers

_FIELDS = {
    "depth": "encoder_layers",
    "heads": "encoder_attention_heads",
    "mlp_size": "encoder_ffn_dim",
    "out_size": "output_dim",
    "activation": "activation_function",
    "mel_bins": "num_mel_bins",
    "channels": "downsample_hidden_size",
}


def _shape_of(config: Any) -> AudioShape:
    return AudioShape(
        family="qwen3_omni_moe",
        head_size=config.d_model // config.encoder_attention_heads,
        chunk_steps=2 * config.n_window,
        frame_chunks=config.n_window_infer // (2 * config.n_window),
        **{field: getattr(config, name) for field, name in _FIELDS.items()},
    )


def _config_fields(shape: AudioShape) -> dict[str, Any]:
    windows = {"n_window": shape.chunk_steps // 2, "n_window_infer": shape.chunk_steps * shape.frame_chunks}
    return {name: getattr(shape, field) for field, name in _FIELDS.items()} | {"d_model": shape.width} | windows


def _describe(encoder: Any, shape: AudioShape, layers: "Layers") -> Parts:
    blocks = [
        Block(
            layers.layer_norm(layer.self_attn_layer_norm),
            _qkv(layer.self_attn, layers),
            layers.linear(layer.self_attn.out_proj),
            layers.layer_norm(layer.final_layer_norm),
            layers.mlp(layer.fc1, layer.activation_fn, layer.fc2),
            saturates=True,
        )
        for layer in encoder.layers
    ]
    if hasattr(encoder, "proj1"):
        project = layers.mlp(encoder.proj1, encoder.act, encoder.proj2)
        tap = Tap(shape.depth - 1, shape.out_size, lambda patches: project(encoder.ln_post(patches)))
    else:  # transformers' Qwen3-ASR keeps the projector outside the encoder
        tap = Tap(shape.depth - 1, shape.width, encoder.ln_post)
    return Parts(layers.spectrogram(encoder, shape), blocks, [tap])


def _qkv(attention: Any, layers: "Layers") -> Layer:
    if hasattr(attention, "q_proj"):
        return layers.side_by_side(attention.q_proj, attention.k_proj, attention.v_proj)
    return layers.linear(getattr(attention, "qkv_proj", None) or attention.qkv)  # vLLM 0.23 has the second name


_VLLM_CLASS = ("qwen3_omni_moe_thinker", "Qwen3OmniMoeAudioEncoder")
ENCODER = TowerKind(_shape_of, _config_fields, _describe, "conv2d1.weight", "fc1", _VLLM_CLASS)
LARGE = AudioShape(family="qwen3_omni_moe", depth=32, heads=20, head_size=64, mlp_size=5120, out_size=2048)
THINKER = ModelType(
    "qwen3_omni_moe",
    {VISION: "Qwen3OmniMoeVisionEncoder", AUDIO: "Qwen3OmniMoeAudioEncoder"},
    "Qwen3OmniMoeThinkerTextRotaryEmbedding",
    "Qwen3OmniMoeThinkerTextRMSNorm",
    video_processor="Qwen2VLVideoProcessor",
    thinker_config="Qwen3OmniMoeThinkerConfig",
)

FAMILY = Family(
    towers={VISION: qwen3_vl.TOWER, AUDIO: ENCODER},
    model_types={"qwen3_omni_moe": THINKER, "qwen3_omni_moe_thinker": THINKER},
    architectures=("Qwen3OmniMoeForConditionalGeneration", "Qwen3OmniMoeThinkerForConditionalGeneration"),
    attention_classes=("Qwen3MoeAttention",),
    sizes={"qwen3-omni-30b-a3b": (replace(qwen3_vl.LARGE, out_size=2048), LARGE)},
    language_models={"qwen3-omni-30b-a3b": qwen3_vl.FAMILY.language_models["qwen3-vl-30b-a3b"]},
)
