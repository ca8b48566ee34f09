"""Extend whichever class vLLM has registered for an architecture, without importing it before vLLM does."""

from dataclasses import dataclass
from typing import Any

from vllm.model_executor.models.registry import ModelRegistry, _BaseRegisteredModel

ARCHITECTURES = ("Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration")


@dataclass(frozen=True)
class _Extended(_BaseRegisteredModel):
    original: Any

    def inspect_model_cls(self) -> Any:
        # We add no capability, so the original's answer holds, and so does vLLM's cache of it.
        return self.original.inspect_model_cls()

    def load_model_cls(self) -> type:
        from vllm_ascend_vit.hosts.vllm.model import extend

        return extend(self.original.load_model_cls())


def extend_registered_models() -> None:
    for architecture in ARCHITECTURES:
        entry = ModelRegistry.models[architecture]
        if not isinstance(entry, _Extended):
            ModelRegistry.models[architecture] = _Extended(entry)
