"""Have vLLM build a model's towers with whole weights on every rank."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from vllm.config import VllmConfig

from vllm_ascend_vit.hosts.vllm.tower import thinker_config

_SPLIT_LAYERS = ("ColumnParallelLinear", "QKVParallelLinear", "RowParallelLinear")


@contextmanager
def whole_weights(vllm_config: VllmConfig) -> Iterator[None]:
    """`data` mode does it, but for the layers of Qwen3-Omni and Qwen3-ASR, which never ask for the mode."""
    with ExitStack() as changes:
        changes.enter_context(patch.object(vllm_config.model_config.multimodal_config, "mm_encoder_tp_mode", "data"))
        if hasattr(thinker_config(vllm_config), "audio_config"):
            from vllm.model_executor.models import qwen3_omni_moe_thinker as omni

            for name in _SPLIT_LAYERS:
                changes.enter_context(patch.object(omni, name, _never_split(getattr(omni, name))))
        yield


def _never_split(layer: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **options: layer(*arguments, **options | {"disable_tp": True})
