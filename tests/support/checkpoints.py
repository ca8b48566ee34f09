"""Small Qwen3-VL checkpoints, built offline, that transformers and vLLM load as they do the real ones."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
    Qwen2VLImageProcessor,
    Qwen3VLConfig,
    Qwen3VLMoeConfig,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

VISION_TOKENS = ("vision_start", "vision_end", "image_pad", "video_pad")
SPECIAL_TOKENS = [f"<|{name}|>" for name in ("endoftext", "im_start", "im_end", *VISION_TOKENS)]
# The messages' contents and nothing else: with no role markers, prompts stay short.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type.startswith('image') %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type.startswith('video') %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}"
    "{% endfor %}"
)

# Head sizes and sections are those of Qwen3-VL-8B; widths and depths are cut down.
TEXT = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5e6,
        "mrope_section": [24, 20, 20],
        "mrope_interleaved": True,
    },
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True}
VISION = {
    "depth": 3,
    "hidden_size": 4 * 72,
    "num_heads": 4,
    "intermediate_size": 256,
    "num_position_embeddings": 12 * 12,
    "deepstack_visual_indexes": [0, 1],
}


def make_tokenizer(*, words=(), named_tokens=None, chat_template=CHAT_TEMPLATE):
    """One token for each byte and for each of `words`. `named_tokens` become attributes, such as `audio_token`."""
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.add_tokens(list(words))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=chat_template,
        **(named_tokens or {}),
    )


def patching(*, patch_size=16, max_pixels=512 * 512):
    """The arguments of an image or video processor."""
    return {
        "size": {"shortest_edge": (4 * patch_size) ** 2, "longest_edge": max_pixels},
        "patch_size": patch_size,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }


def make_processor(*, words=(), max_pixels=512 * 512):
    """Qwen3-VL's processor over a tokenizer that has one token for each byte and for each of `words`."""
    return Qwen3VLProcessor(
        image_processor=Qwen2VLImageProcessor(**patching(max_pixels=max_pixels)),
        video_processor=Qwen3VLVideoProcessor(**patching(max_pixels=max_pixels)),
        tokenizer=make_tokenizer(words=words),
        chat_template=CHAT_TEMPLATE,
    )


def token_ids(tokenizer, *names):
    """A configuration's fields for these of the special tokens: `image_pad` gives `image_token_id`."""
    return {f"{name.removesuffix('_pad')}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in names}


def make_config(tokenizer, *, moe=False, text=None, vision=None):
    """The configuration of a small model for `tokenizer`; `text` and `vision` override fields of its two halves."""
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    text_config = TEXT | (EXPERTS if moe else {}) | tokens | (text or {})
    return (Qwen3VLMoeConfig if moe else Qwen3VLConfig)(
        text_config=text_config,
        vision_config=VISION | {"out_hidden_size": text_config["hidden_size"]} | (vision or {}),
        **token_ids(tokenizer, *VISION_TOKENS),
        tie_word_embeddings=False,
    )


def save_checkpoint(folder, model, processor, **save_options):
    """Write the files of a Qwen3-VL repository on the hub, with the weights in bfloat16 as they are there."""
    # Published checkpoints hold each expert transposed. transformers loads either layout, vLLM only that one.
    weights = {
        name: weight.mT.contiguous() if ".experts." in name else weight
        for name, weight in model.to(torch.bfloat16).state_dict().items()
    }
    model.save_pretrained(folder, state_dict=weights, save_original_format=False, **save_options)
    for part in (processor, processor.image_processor, processor.video_processor):
        part.save_pretrained(folder)
    return Path(folder)


def random_checkpoint(folder, *, moe=False, text=None, vision=None, max_pixels=512 * 512, **save_options):
    """Write a model with seeded random weights and return its folder. `save_options` go to `save_pretrained`."""
    processor = make_processor(max_pixels=max_pixels)
    config = make_config(processor.tokenizer, moe=moe, text=text, vision=vision)
    return save_checkpoint(folder, random_model(AutoModelForImageTextToText, config), processor, **save_options)


@torch.no_grad()
def random_model(auto_class, config):
    """Every parameter matters in it: transformers starts from zero biases, unit norms and nearly flat attention."""
    with torch.random.fork_rng(devices=[]):
        model = auto_class.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in sorted(model.named_parameters()):
        if name.endswith("bias"):
            mean, std = 0.0, 0.1
        elif name.endswith("A_log"):
            mean, std = -3.0, 1.0  # a gated delta net then remembers for tens of tokens
        elif parameter.ndim == 1:
            mean, std = parameter[0].item(), 0.2  # a norm's weight: it starts at 0 where the norm adds 1 to it
        elif name.endswith(("embed_tokens.weight", "pos_embed.weight")):
            mean, std = 0.0, 0.5
        else:
            # Unit gain, so that attention scores have a spread of about one.
            fan_in = parameter.shape[-1] if ".experts." in name else parameter[0].numel()
            mean, std = 0.0, fan_in**-0.5
        parameter.normal_(mean, std, generator=generator)
    return model
