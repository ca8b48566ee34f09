"""The models under test. transformers and vLLM both load each of them."""

import json

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config

from tests.support.checkpoints import TEXT, make_processor, random_checkpoint, random_model

ADAPTER = "adapter"
_ADAPTED = ("self_attn.o_proj", "mlp.down_proj", "mlp.up_proj")


def _text_only(folder, config_class, **fields):
    tokenizer = make_processor().tokenizer
    config = config_class(**TEXT | {"vocab_size": len(tokenizer), "rope_parameters": None} | fields)
    random_model(AutoModelForCausalLM, config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _smollm2(_):
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])


# Each takes an empty folder and returns the model's.
BUILDERS = {
    "dense": random_checkpoint,
    # One layer has a plain MLP in place of experts.
    "moe": lambda folder: random_checkpoint(folder, moe=True, text={"mlp_only_layers": [1]}),
    "qwen3": lambda folder: _text_only(folder, Qwen3Config),
    "llama": lambda folder: _text_only(folder, LlamaConfig, attention_bias=True, mlp_bias=True),
    "smollm2": _smollm2,
}


def adapt(checkpoint, folder):
    """Write a LoRA adapter, and a model with it merged in. Returns their folders."""
    model, rank, weights = AutoModelForCausalLM.from_pretrained(checkpoint), 8, {}
    generator = torch.Generator().manual_seed(0)
    for name, layer in model.requires_grad_(False).named_modules():
        if name.endswith(_ADAPTED):
            down = torch.randn(rank, layer.in_features, generator=generator) * layer.in_features**-0.5
            up = torch.randn(layer.out_features, rank, generator=generator) * 0.2
            layer.weight += up @ down
            weights |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
    adapter, merged = folder / ADAPTER, folder / "merged"
    model.save_pretrained(merged)
    adapter.mkdir()
    save_file(weights, adapter / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": [name.partition(".")[2] for name in _ADAPTED]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    return adapter, merged
