"""Extend whichever class vLLM has registered for an architecture, without importing it before vLLM does."""

from dataclasses import dataclass
from typing import Any

from vllm.model_executor.models.registry import ModelRegistry, _BaseRegisteredModel

from vllm_ascend_vit.settings import settings

ARCHITECTURES = ("Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration")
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


def extend_registered_models() -> None:
    text_only = TEXT_ONLY_ARCHITECTURES if settings().sp_min_tokens else ()
    for architecture in (*ARCHITECTURES, *text_only):
        entry = ModelRegistry.models[architecture]
        if not isinstance(entry, _Extended):
            ModelRegistry.models[architecture] = _Extended(entry, architecture in text_only)
