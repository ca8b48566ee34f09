"""The shapes of the models' towers: from a configuration, or built in."""

from dataclasses import replace
from typing import Any

from vllm_ascend_vit.planning.shape import AudioShape, TowerShape, VisionShape


def shape_from_config(config: Any) -> TowerShape:
    """From a `vision_config` or an `audio_config`, transformers' or vLLM's."""
    return _audio_shape(config) if hasattr(config, "num_mel_bins") else _vision_shape(config)


def _vision_shape(config: Any) -> VisionShape:
    rotary = getattr(config, "rope_parameters", None) or {}
    shape = VisionShape(
        depth=config.depth,
        heads=config.num_heads,
        head_size=config.hidden_size // config.num_heads,
        mlp_size=config.intermediate_size,
        out_size=config.out_hidden_size,
        activation=config.hidden_act,
        deepstack=tuple(getattr(config, "deepstack_visual_indexes", None) or ()),
        patch_size=config.patch_size,
        temporal_patch_size=config.temporal_patch_size,
        channels=config.in_channels,
        merge_size=config.spatial_merge_size,
        rotary_base=rotary.get("rope_theta", VisionShape.rotary_base),
    )
    if hasattr(config, "fullatt_block_indexes"):
        return _as_qwen2_5_vl(shape, config.fullatt_block_indexes, config.window_size)
    return shape


def _as_qwen2_5_vl(shape: VisionShape, full_blocks: list[int], window_pixels: int) -> VisionShape:
    return replace(
        shape,
        family="qwen2_5_vl",
        gated_mlp=True,
        norm_op="add_rms_norm",
        window_blocks=tuple(block for block in range(shape.depth) if block not in full_blocks),
        window_side=window_pixels // shape.patch_size // shape.merge_size * shape.merge_size,
    )


def _audio_shape(config: Any) -> AudioShape:
    return AudioShape(
        depth=config.encoder_layers,
        heads=config.encoder_attention_heads,
        head_size=config.d_model // config.encoder_attention_heads,
        mlp_size=config.encoder_ffn_dim,
        out_size=config.output_dim,
        activation=config.activation_function,
        mel_bins=config.num_mel_bins,
        channels=config.downsample_hidden_size,
        chunk_steps=2 * config.n_window,
        frame_chunks=config.n_window_infer // (2 * config.n_window),
    )


_SMALL = VisionShape(depth=24, heads=16, head_size=64, mlp_size=4096, out_size=2048, deepstack=(5, 11, 17))
_LARGE = VisionShape(depth=27, heads=16, head_size=72, mlp_size=4304, out_size=4096, deepstack=(8, 16, 24))
_WINDOWED = VisionShape(
    depth=32, heads=16, head_size=80, mlp_size=3420, out_size=3584, activation="silu", patch_size=14
)

BUILT_IN_SHAPES = {
    "qwen3-vl-2b": _SMALL,
    "qwen3-vl-4b": replace(_SMALL, out_size=2560),
    "qwen3-vl-8b": _LARGE,
    "qwen3-vl-32b": replace(_LARGE, out_size=5120),
    "qwen3-vl-30b-a3b": replace(_LARGE, out_size=2048),
    "qwen3-vl-235b-a22b": _LARGE,
    "qwen3.5-0.8b": VisionShape(depth=12, heads=12, head_size=64, mlp_size=3072, out_size=1024),
    "qwen3.5-4b": replace(_SMALL, out_size=2560, deepstack=()),
    "qwen3.5-9b": replace(_LARGE, deepstack=()),
    "qwen3.5-35b-a3b": replace(_LARGE, out_size=2048, deepstack=()),
    "qwen2.5-vl-7b": _as_qwen2_5_vl(_WINDOWED, [7, 15, 23, 31], 112),
    "qwen3-omni-30b-a3b": replace(_LARGE, out_size=2048),
}
BUILT_IN_AUDIO_SHAPES = {
    "qwen3-omni-30b-a3b": AudioShape(depth=32, heads=20, head_size=64, mlp_size=5120, out_size=2048),
    "qwen3-asr-1.7b": AudioShape(depth=24, heads=16, head_size=64, mlp_size=4096, out_size=2048),
    "qwen3-asr-0.6b": AudioShape(depth=18, heads=14, head_size=64, mlp_size=3584, out_size=1024),
}
