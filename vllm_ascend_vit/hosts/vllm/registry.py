"""Extend whichever class vLLM has registered for an architecture, without importing it before vLLM does."""

from dataclasses import dataclass
from typing import Any

from vllm.model_executor.models.registry import ModelRegistry, _BaseRegisteredModel

from vllm_ascend_vit.settings import settings

ARCHITECTURES = (
    "Qwen3VLForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
    "Qwen2_5_VLForConditionalGeneration",
    "Qwen3OmniMoeForConditionalGeneration",
    "Qwen3OmniMoeThinkerForConditionalGeneration",
    "Qwen3ASRForConditionalGeneration",
)
# Sequence parallelism is all that we have for these.
TEXT_ONLY_ARCHITECTURES = ("LlamaForCausalLM", "Qwen3ForCausalLM")


@dataclass(frozen=True)
class _Extended(_BaseRegisteredModel):
    original: Any
    text_only: bool

    def inspect_model_cls(self) -> Any:
        # We add no capability, so the original's answer holds, and so does vLLM's cache of it.
        return self.original.inspect_model_cls()

    def load_model_cls(self) -> type:
        from vllm_ascend_vit.hosts.vllm.model import extend, extend_text_only

        return (extend_text_only if self.text_only else extend)(self.original.load_model_cls())


class _Models(dict[str, Any]):
    """vLLM's table of models. It also extends what a later plugin registers, as vllm-ascend does Qwen3.5."""

    def __setitem__(self, architecture: str, entry: Any) -> None:
        text_only = architecture in TEXT_ONLY_ARCHITECTURES and settings().sp_min_tokens is not None
        if (text_only or architecture in ARCHITECTURES) and not isinstance(entry, _Extended):
            entry = _Extended(entry, text_only)
        super().__setitem__(architecture, entry)


def extend_registered_models() -> None:
    models = _Models()
    for architecture, entry in ModelRegistry.models.items():
        models[architecture] = entry
    ModelRegistry.models = models
