"""Small checkpoints of the other Qwen families, with the files, weight names and config.json of the published ones."""

import copy
import json
import re
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file

from tests.support import checkpoints
from tests.support.checkpoints import EXPERTS, TEXT, VISION, VISION_TOKENS, patching, token_ids

FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen2_5_vl", "qwen3_omni_moe", "qwen3_asr")
# Qwen3-ASR is published twice. "qwen3_asr" is the "-hf" repository, which transformers and vLLM 0.36 read.
# This is the first one, with a `thinker_config`: both versions of vLLM read it, and transformers does not.
ORIGINAL_ASR = "qwen3_asr_original"

AUDIO_TOKENS = ("audio_start", "audio_end", "audio_pad")
NAMED_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "audio_token": "<|audio_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
CHAT_TEMPLATE = checkpoints.CHAT_TEMPLATE.replace(
    "{% elif", "{% elif 'audio' in part.type %}<|audio_start|><|audio_pad|><|audio_end|>{% elif"
)

# Head sizes, sections and windows are the real ones; widths and depths are cut down.
PATCHES = {"in_channels": 3, "patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2}
QWEN3_VISION = VISION | PATCHES | {"hidden_act": "gelu_pytorch_tanh"}
QWEN2_5_VISION = {
    "depth": 4,
    "fullatt_block_indexes": [1, 3],
    "window_size": 112,
    "hidden_size": 4 * 80,
    "num_heads": 4,
    "intermediate_size": 220,  # like the real 3420, no multiple of 8
    "hidden_act": "silu",
    "in_chans": 3,
    "patch_size": 14,
    "spatial_patch_size": 14,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "tokens_per_second": 2,
}
AUDIO = {
    "encoder_layers": 2,
    "d_model": 4 * 64,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 256,
    "activation_function": "gelu",
    "downsample_hidden_size": 16,
    "num_mel_bins": 128,
    "n_window": 50,
    "n_window_infer": 800,
    "conv_chunksize": 500,
    "scale_embedding": False,
}
DECODER = {name: value for name, value in TEXT.items() if name != "rope_parameters"} | {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
}
QWEN3_5_TEXT = DECODER | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 256,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
# Omni and the original ASR were written by transformers 4.
THINKER_ROPE = {
    "rope_theta": 1e6,
    "rope_scaling": {
        "type": "default",
        "rope_type": "default",
        "mrope_section": [24, 20, 20],
        "interleaved": True,
        "mrope_interleaved": True,
    },
}


class _Overrides(NamedTuple):
    vision: dict
    audio: dict
    text: dict
    max_pixels: int


class _Repository(NamedTuple):
    config: dict
    weights: dict[str, torch.Tensor]
    processor: transformers.ProcessorMixin


def family_checkpoint(folder, family, *, vision=None, audio=None, text=None, max_pixels=512 * 512):
    """Write a model with seeded random weights and return its folder.

    `family` is one of FAMILIES, or ORIGINAL_ASR, which has the weights of "qwen3_asr". `vision`, `audio` and `text`
    override fields of those parts of the configuration.
    """
    folder, tokenizer = Path(folder), family_tokenizer()
    text = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None} | (text or {})
    config, weights, processor = _BUILDERS[family](tokenizer, _Overrides(vision or {}, audio or {}, text, max_pixels))

    _save_processor(folder, processor)
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}, indent=2))
    weights = {name: weight.to(torch.bfloat16).contiguous() for name, weight in weights.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def family_tokenizer():
    return checkpoints.make_tokenizer(named_tokens=NAMED_TOKENS, chat_template=CHAT_TEMPLATE)


def _qwen3_5(tokenizer, overrides, moe=False):
    model_type = "qwen3_5_moe" if moe else "qwen3_5"
    experts = EXPERTS | {"shared_expert_intermediate_size": 64} if moe else {}
    text = QWEN3_5_TEXT | experts | {"model_type": f"{model_type}_text"} | overrides.text
    vision = QWEN3_VISION | {"model_type": model_type, "hidden_size": 4 * (72 if moe else 64)}
    vision |= {"deepstack_visual_indexes": [], "out_hidden_size": text["hidden_size"]}
    config = {
        "architectures": [f"Qwen3_5{'Moe' if moe else ''}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": text,
        "vision_config": vision | overrides.vision,
        "tie_word_embeddings": False,
        **token_ids(tokenizer, *VISION_TOKENS),
    }
    processor = transformers.Qwen3VLProcessor(
        **_pictures(transformers.Qwen3VLVideoProcessor, max_pixels=overrides.max_pixels),
        tokenizer=tokenizer,
        chat_template=CHAT_TEMPLATE,
    )
    return _Repository(config, _random_weights(config), processor)


def _qwen2_5_vl(tokenizer, overrides):
    # There is no head_dim, and the language model's fields are at the top.
    text = {name: value for name, value in DECODER.items() if name != "head_dim"} | {"hidden_size": 4 * 128}
    text |= {"rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}} | overrides.text
    config = {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        "vision_config": QWEN2_5_VISION | {"out_hidden_size": text["hidden_size"]} | overrides.vision,
        **text,
        **token_ids(tokenizer, *VISION_TOKENS),
    }
    weights = _renamed(_random_weights(config), {r"model\.visual": "visual", r"model\.language_model": "model"})
    processor = transformers.Qwen2_5_VLProcessor(
        **_pictures(transformers.Qwen2VLVideoProcessor, max_pixels=overrides.max_pixels, patch_size=14),
        tokenizer=tokenizer,
        chat_template=CHAT_TEMPLATE,
    )
    return _Repository(config, weights, processor)


def _qwen3_omni_moe(tokenizer, overrides):
    """Like the Thinking and Captioner models, it has no talker."""
    text = DECODER | THINKER_ROPE | EXPERTS | {"model_type": "qwen3_omni_moe_text"} | overrides.text
    vision = QWEN3_VISION | {"model_type": "qwen3_omni_moe_vision_encoder", "out_hidden_size": text["hidden_size"]}
    vision |= {"apply_vit_abs_pos_embed": True, "tokens_per_second": 2} | overrides.vision
    # vLLM sizes the table of positions by this field, and transformers by num_position_embeddings.
    vision["image_size"] = round(vision["num_position_embeddings"] ** 0.5) * vision["patch_size"]
    audio = {"model_type": "qwen3_omni_moe_audio_encoder", "max_source_positions": 1500}
    config = {
        "architectures": ["Qwen3OmniMoeForConditionalGeneration"],
        "model_type": "qwen3_omni_moe",
        "enable_audio_output": False,
        "thinker_config": {
            "model_type": "qwen3_omni_moe_thinker",
            "text_config": text,
            "vision_config": vision,
            "audio_config": AUDIO | audio | {"output_dim": text["hidden_size"]} | overrides.audio,
            "position_id_per_seconds": 13,
            "seconds_per_chunk": 2,
            **token_ids(tokenizer, *VISION_TOKENS, *AUDIO_TOKENS),
        },
    }
    weights = _in_thinker(_one_weight_per_expert(_renamed(_random_weights(config), {r"thinker\.": ""})))
    processor = transformers.Qwen3OmniMoeProcessor(
        **_pictures(transformers.Qwen2VLVideoProcessor, max_pixels=overrides.max_pixels),
        feature_extractor=_whisper_features(),
        tokenizer=tokenizer,
        chat_template=CHAT_TEMPLATE,
    )
    return _Repository(config, weights, processor)


def _qwen3_asr(tokenizer, overrides):
    """Its configuration has no sections: with sound and text alone, the three rows of positions are equal."""
    text = DECODER | {"model_type": "qwen3", "tie_word_embeddings": True}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": THINKER_ROPE["rope_theta"]}} | overrides.text
    audio = {"model_type": "qwen3_asr_encoder", "max_position_embeddings": 13, "output_dim": text["hidden_size"]}
    config = {
        "architectures": ["Qwen3ASRForConditionalGeneration"],
        "model_type": "qwen3_asr",
        "text_config": text,
        "audio_config": AUDIO | audio | overrides.audio,
        "tie_word_embeddings": True,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        **token_ids(tokenizer, "audio_pad"),
    }
    weights = _random_weights(config)
    del weights["lm_head.weight"]
    processor = transformers.Qwen3ASRProcessor(transformers.Qwen3ASRFeatureExtractor(), tokenizer, CHAT_TEMPLATE)
    return _Repository(config, weights, processor)


def _original_qwen3_asr(tokenizer, overrides):
    converted, weights, _ = _qwen3_asr(tokenizer, overrides)
    text, audio = converted["text_config"], converted["audio_config"]
    del text["rope_parameters"], audio["max_position_embeddings"]
    config = {
        "architectures": converted["architectures"],
        "model_type": "qwen3_asr",
        "thinker_config": {
            "model_type": "qwen3_asr",
            "text_config": THINKER_ROPE | text,
            "audio_config": audio | {"model_type": "qwen3_asr_audio_encoder", "max_source_positions": 1500},
            **token_ids(tokenizer, *AUDIO_TOKENS),
        },
    }
    weights["lm_head.weight"] = weights["model.language_model.embed_tokens.weight"]
    weights = _in_thinker(_renamed(weights, {r"model\.multi_modal_projector\.linear_": "model.audio_tower.proj"}))
    return _Repository(config, weights, transformers.Qwen3ASRProcessor(_whisper_features(), tokenizer, CHAT_TEMPLATE))


_BUILDERS = {
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": lambda tokenizer, overrides: _qwen3_5(tokenizer, overrides, moe=True),
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_omni_moe": _qwen3_omni_moe,
    "qwen3_asr": _qwen3_asr,
    ORIGINAL_ASR: _original_qwen3_asr,
}


def _random_weights(fields):
    """Under the names that transformers' modules have."""
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(copy.deepcopy(fields))
    return checkpoints.random_model(transformers.AutoModelForMultimodalLM, config).state_dict()


def _renamed(weights, prefixes):
    for old, new in prefixes.items():
        weights = {re.sub(f"^{old}", new, name): weight for name, weight in weights.items()}
    return weights


def _in_thinker(weights):
    return _renamed(weights, {r"model\.(?=visual|audio_tower)": "", r"model\.language_model": "model", "": "thinker."})


def _one_weight_per_expert(weights):
    split = {}
    for name, weight in weights.items():
        module, _, fused = name.rpartition(".")
        if not module.endswith(".experts"):
            split[name] = weight
            continue
        parts = fused.split("_")[:-1]  # gate_up_proj or down_proj
        for index, expert in enumerate(weight):
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                split[f"{module}.{index}.{part}_proj.weight"] = rows
    return split


def _pictures(video_processor, **options):
    return {
        "image_processor": transformers.Qwen2VLImageProcessor(**patching(**options)),
        "video_processor": video_processor(**patching(**options)),
    }


def _whisper_features():
    return transformers.WhisperFeatureExtractor(feature_size=AUDIO["num_mel_bins"], return_attention_mask=True)


def _save_processor(folder, processor):
    """Most of these repositories predate processor_config.json: pictures and sound share preprocessor_config.json."""
    processor.tokenizer.save_pretrained(folder)
    shared = {"processor_class": type(processor).__name__}
    for name in ("image_processor", "feature_extractor"):
        if hasattr(processor, name):
            shared |= json.loads(getattr(processor, name).to_json_string())
    (folder / "preprocessor_config.json").write_text(json.dumps(shared, indent=2))
    if hasattr(processor, "video_processor"):
        processor.video_processor.save_pretrained(folder)
