"""Our preprocessing beside vLLM's, as the server starts, with the checkpoint's and the server's own settings."""

from copy import copy
from typing import Any

import numpy as np
import torch
from PIL import Image
from vllm.multimodal.inputs import nested_tensors_equal

from vllm_ascend_vit.hosts.vllm.preprocessing.deferral import PARTS, PIXEL_KEYS, Unrecognised
from vllm_ascend_vit.hosts.vllm.preprocessing.processor import Compacting
from vllm_ascend_vit.hosts.vllm.preprocessing.transport import PATCH_KEYS, unpack
from vllm_ascend_vit.media.compact import PatchBatch


class Differs(Exception):
    pass


def trusted_class(processor: Any, modality: str) -> type:
    """That of transformers' processor for the modality, once ours has given exactly its result."""
    kind = type(getattr(processor.info.get_hf_processor(), PARTS[modality]))
    if not kind.__module__.startswith("transformers.") or not kind.__name__.endswith("Processor"):
        raise Unrecognised(f"the processor is a {kind.__name__}")
    stock = copy(processor)
    vars(stock)["cache"] = None  # where older releases keep it
    ours, compacting = copy(stock), Compacting(stock, {kind})
    ours._apply_hf_processor_main, ours._get_mm_fields_config = compacting.strictly, compacting.fields

    def result_of(one: Any) -> Any:
        items = one.info.parse_mm_data({modality: [_sample(modality)]})
        return one(one.info.get_tokenizer().encode(one.dummy_inputs.get_dummy_text({modality: 1})), items)

    try:
        wanted = result_of(stock)
    except Exception as error:
        raise Unrecognised(f"with these settings vLLM refuses our sample {modality}") from error
    try:
        got = result_of(ours)
    except ValueError as error:  # vLLM wraps what a processor raises
        raise error.__cause__ or error from None
    if PATCH_KEYS[modality] not in got["mm_kwargs"][modality][0]:
        raise Differs("vLLM did not call it")
    require_same(got, wanted, processor.info.ctx.model_config.dtype)
    return kind


def _sample(modality: str) -> Any:
    """No side is whole tokens. The video has a frame that repeats, and an odd picture at its end."""
    noise = np.random.default_rng(0).integers(256, size=(3, 270, 330, 3), dtype=np.uint8)
    if modality == "image":
        return Image.fromarray(noise[0])
    pace = {"total_num_frames": 5, "fps": 2.0, "duration": 2.5, "frames_indices": list(range(5))}
    return noise[[0, 1, 0, 1, 2], :90, :150], pace | {"video_backend": "opencv", "do_sample_frames": False}


def require_same(got: Any, wanted: Any, dtype: torch.dtype) -> None:
    """Of two results of vLLM's processor."""
    for name in ("prompt_token_ids", "mm_hashes"):
        if got[name] != wanted[name]:
            raise Differs(f"its {name} differ from vLLM's")
    for modality, items in wanted["mm_kwargs"].items():
        for ours, theirs in zip(got["mm_kwargs"][modality], items, strict=True):
            fields = {key: field.data for key, field in ours.items()}
            if packed := fields.pop(PATCH_KEYS.get(modality), None):
                fields[PIXEL_KEYS[modality]] = PatchBatch([unpack(packed)]).whole(torch.device("cpu"), dtype)
            for key in {*fields, *theirs}:
                if key not in fields or key not in theirs or not nested_tensors_equal(fields[key], theirs[key].data):
                    raise Differs(f"its {key} differ from vLLM's")
