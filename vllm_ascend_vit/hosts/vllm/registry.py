"""Extend whichever class vLLM has registered for an architecture, without importing it before vLLM does."""

import os
from dataclasses import dataclass
from multiprocessing import parent_process
from typing import Any

from vllm import ModelRegistry

from vllm_ascend_vit import PREFIX, __version__
from vllm_ascend_vit.hosts.vllm import preprocessing, probes
from vllm_ascend_vit.hosts.vllm.report import PREPROCESSING, Outcome, report
from vllm_ascend_vit.models import FAMILIES
from vllm_ascend_vit.settings import VARIABLES, settings
from vllm_ascend_vit.validation import describe_error

ARCHITECTURES = {name for family in FAMILIES for name in family.architectures}
# Sequence parallelism is all that we have for these.
TEXT_ONLY_ARCHITECTURES = ("LlamaForCausalLM", "Qwen3ForCausalLM")


@dataclass(frozen=True)
class _Extended:
    """An entry of vLLM's table. We add no capability, so the original answers all other questions about the class."""

    original: Any
    text_only: bool

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)

    def load_model_cls(self) -> type:
        base = self.original.load_model_cls()
        try:
            from vllm_ascend_vit.hosts.vllm.model import extend

            return extend(base, self.text_only)
        except Exception as error:  # a broken installation or a changed vLLM can raise anything
            report({"model": Outcome.aside(f"loading the plugin {describe_error(error)}")})
            return base


class _Models(dict[str, Any]):
    """vLLM's table of models. It also extends what a later plugin registers, as vllm-ascend does Qwen3.5."""

    def __setitem__(self, architecture: str, entry: Any) -> None:
        text_only = architecture in TEXT_ONLY_ARCHITECTURES and settings().sp_min_tokens is not None
        if (text_only or architecture in ARCHITECTURES) and not isinstance(entry, _Extended):
            entry = _Extended(entry, text_only)
        super().__setitem__(architecture, entry)


def install() -> None:
    for name in VARIABLES:
        probes.key_compiled_graphs_on(name, os.getenv(name))
    probes.key_compiled_graphs_on(f"{PREFIX}VERSION", __version__)
    models = _Models()
    for architecture, entry in ModelRegistry.models.items():
        models[architecture] = entry
    ModelRegistry.models = models
    if settings().preprocess:
        try:
            preprocessing.install()
        except Exception as error:  # a changed vLLM can raise anything
            aside = Outcome.aside(f"loading it {describe_error(error)}")
            report({PREPROCESSING: aside}, warns=parent_process() is None, sums_up=False)
