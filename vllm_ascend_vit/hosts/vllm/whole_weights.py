"""Have vLLM build a model's towers with whole weights on every rank, in a form that its own forward pass can run."""

from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any
from unittest.mock import patch

from vllm.config import VllmConfig

from vllm_ascend_vit.hosts.vllm import probes
from vllm_ascend_vit.models.family import AUDIO


def ask_for_whole_weights(vllm_config: VllmConfig, changes: ExitStack) -> None:
    """Until `changes` closes. `data` mode does it, but for the layers of Qwen3-Omni and Qwen3-ASR."""
    changes.enter_context(patch.object(vllm_config.model_config.multimodal_config, "mm_encoder_tp_mode", "data"))
    if AUDIO in probes.tower_configs(vllm_config):
        omni = import_module(probes.OMNI_MODULE)
        changes.enter_context(patch.object(omni, probes.OMNI_RANK_COUNT, lambda: 1))
        for name in probes.OMNI_SPLIT_LAYERS:
            changes.enter_context(patch.object(omni, name, _never_split(getattr(omni, name))))


def _never_split(layer: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **options: layer(*arguments, **options | {"disable_tp": True})
