"""vLLM's renderer, with each step of ours that has matched its own."""

import logging
import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

from PIL import Image

from vllm_ascend_vit.hosts.vllm import probes
from vllm_ascend_vit.hosts.vllm.preprocessing.comparison import Differs, trusted_class
from vllm_ascend_vit.hosts.vllm.preprocessing.deferral import PARTS, Unrecognised
from vllm_ascend_vit.hosts.vllm.preprocessing.processor import Compacting
from vllm_ascend_vit.hosts.vllm.preprocessing.transport import local_readers
from vllm_ascend_vit.hosts.vllm.report import PREPROCESSING, Outcome, listing, report
from vllm_ascend_vit.media.cutting import threads
from vllm_ascend_vit.validation import describe_error

logger = logging.getLogger(__name__)

_KEPT_PILLOW_BLOCKS = 16  # of 16 MiB
_for_own_engine = ContextVar("for_own_engine", default=False)


@cache
def extend(base: Any) -> type:
    class Extended(base):
        def __init__(self, config: Any, *arguments: Any, **options: Any) -> None:
            super().__init__(config, *arguments, **options)
            if getattr(self, "mm_processor", None) is not None:
                try:
                    with probes.set_default_torch_num_threads(1):  # a forked engine would hang on OpenMP's threads
                        outcomes = adopt(self.mm_processor, config)
                except Exception as error:  # a host that has changed can fail in any way
                    outcomes = {PREPROCESSING: Outcome.aside(f"probing vLLM {describe_error(error)}")}
                report(outcomes, sums_up=False)
                logger.info("vllm-ascend-vit in the front end: %s", listing(outcomes))

        def _process_multimodal(self, *arguments: Any, **options: Any) -> Any:
            """What skips the cache goes back to a client, as from `/render`, and so must be in vLLM's own form."""
            token = _for_own_engine.set(not options.get("skip_mm_cache"))
            try:
                return super()._process_multimodal(*arguments, **options)
            finally:
                _for_own_engine.reset(token)

    Extended.__name__, Extended.__qualname__ = base.__name__, base.__qualname__
    return Extended


def adopt(processor: Any, vllm_config: Any) -> dict[str, Outcome]:
    if getattr(vllm_config.compilation_config, "cudagraph_mm_encoder", False):
        return {PREPROCESSING: Outcome(False, "encoder graphs read the pixels themselves")}
    if not type(processor).__module__.startswith("vllm."):
        return {PREPROCESSING: Outcome(False, f"{type(processor).__module__} has a processor of its own")}
    trusted: set[type] = set()
    readers = local_readers(vllm_config)

    def adopt_pixels(modality: str) -> str:
        trusted.add(trusted_class(processor, modality))
        return f"{threads()} thread(s){', shared memory' if readers else ''}"

    limit = vllm_config.model_config.multimodal_config.get_limit_per_prompt
    outcomes = {f"{name} {PREPROCESSING}": _outcome_of(adopt_pixels, name) for name in PARTS if limit(name)}
    if limit("video"):
        outcomes["video decoding"] = _outcome_of(_adopt_decoding)
    if trusted:
        _switch(processor, Compacting(processor, trusted, readers))
    if trusted and "PILLOW_BLOCKS_MAX" not in os.environ:  # fresh pages cost a large photo a third of its decoding
        Image.core.set_blocks_max(_KEPT_PILLOW_BLOCKS)
    return outcomes or {PREPROCESSING: Outcome(False, "its inputs are turned off")}


def _switch(processor: Any, ours: Compacting) -> None:
    def apply(*arguments: Any, **options: Any) -> Any:
        return (ours.or_stock if _for_own_engine.get() else ours.stock)(*arguments, **options)

    processor._apply_hf_processor_main, processor._get_mm_fields_config = apply, ours.fields


def _adopt_decoding() -> str:
    from vllm_ascend_vit.hosts.vllm.preprocessing.video import adopt_loaders

    adopt_loaders()
    return "H.264 and H.265"


def _outcome_of(adopt_part: Callable[..., str], *arguments: Any) -> Outcome:
    try:
        return Outcome(True, adopt_part(*arguments))
    except Unrecognised as reason:
        return Outcome(False, str(reason))
    except Differs as reason:
        return Outcome.aside(str(reason))
    except Exception as error:  # a host that has changed can fail in any way
        return Outcome.aside(f"comparing it {describe_error(error)}")
