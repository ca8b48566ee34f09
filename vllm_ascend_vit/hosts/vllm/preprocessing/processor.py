"""vLLM's multimodal processor, giving compact patches in place of `pixel_values`."""

import logging
from collections.abc import Collection
from copy import copy
from typing import Any

from vllm.multimodal.inputs import MultiModalFieldConfig

from vllm_ascend_vit.hosts.vllm.preprocessing.deferral import PIXEL_KEYS, Pending, deferring
from vllm_ascend_vit.hosts.vllm.preprocessing.transport import PATCH_KEYS, pack
from vllm_ascend_vit.media.cutting import cut_all

logger = logging.getLogger(__name__)


class Compacting:
    """Stands in for the step of `processor` that calls transformers. Hashing, caching and the prompt stay vLLM's."""

    def __init__(self, processor: Any, trusted: Collection[type], readers: int = 0) -> None:
        self._stock, self._deferring, self._readers = copy(processor), copy(processor), readers
        info = self._deferring.info = copy(processor.info)
        info.get_hf_processor = lambda **options: deferring(processor.info.get_hf_processor(**options), trusted)

    def fields(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        """Not `keep_on_cpu`: vLLM takes such a field for metadata, and sends it even after a prefix cache hit."""
        ours = {key: MultiModalFieldConfig.batched(modality) for modality, key in PATCH_KEYS.items()}
        return {**self._stock._get_mm_fields_config(*arguments, **options), **ours}

    def strictly(self, *arguments: Any, **options: Any) -> Any:
        result = self._deferring._apply_hf_processor_main(*arguments, **options)
        features = result[1] if isinstance(result, tuple) else result  # older releases return the prompt too
        for modality, key in PIXEL_KEYS.items():
            if isinstance(features.get(key), Pending):
                items = cut_all(features.pop(key).cuts)
                features[PATCH_KEYS[modality]] = [pack(item, self._readers) for item in items]
        return result

    def or_stock(self, *arguments: Any, **options: Any) -> Any:
        try:
            return self.strictly(*arguments, **options)
        except Exception as error:  # if the request is at fault, the error that it gets is vLLM's own
            logger.debug("vllm-ascend-vit leaves a request's pixels to vLLM: %.200s", error.__cause__ or error)
        return self.stock(*arguments, **options)

    def stock(self, *arguments: Any, **options: Any) -> Any:
        return self._stock._apply_hf_processor_main(*arguments, **options)
