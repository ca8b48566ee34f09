"""Read one tower's weights from a checkpoint, in a folder or on the hub."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME, cached_file

from vllm_ascend_vit.hosts.transformers.config import Model, load_class, load_config, stored_fields
from vllm_ascend_vit.models.family import AUDIO, VISION
from vllm_ascend_vit.validation import one_line

# As in transformers.
_IN_ORDER_OF_PREFERENCE = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)


class _Index(BaseModel):
    weight_map: dict[str, str]


def load_tower(model: Model, dtype: torch.dtype, device: torch.device, which: str = VISION) -> Any:
    """transformers' tower. Files that hold none of its weights are neither opened nor downloaded."""
    config = load_config(model)
    tower_config = config.tower(which, model)
    tower = empty_tower(load_class(config.kind, config.kind.towers[which]), tower_config, device)
    wanted, weights = tower.state_dict(), {}
    files = {file for key, file in weight_map(model).items() if _name_in(which, key)}
    for file in sorted(files):
        with open_weights(model, file) as tensors:
            for key, read in tensors.items():
                if (name := _name_in(which, key)) in wanted:
                    weights[name] = _checked(key, read(), wanted[name]).to(device, dtype, copy=True)
    if missing := [name for name in wanted if name not in weights]:
        raise ValueError(f"{model} lacks {len(missing)} of the tower's weights, such as {which}.{missing[0]}")
    tower.load_state_dict(weights, assign=True)
    return tower


def empty_tower(kind: type[PreTrainedModel], config: Any, device: torch.device) -> Any:
    """A tower for inference, waiting for a state dict to be assigned."""
    with torch.device("meta"):
        tower = kind._from_config(config, attn_implementation="sdpa")
    # Rotary frequencies and sinusoids are buffers that no state dict holds.
    for module in tower.modules():
        if any(buffer.is_meta for buffer in module.buffers(recurse=False)):
            tower._init_weights(module.to_empty(device=device).float())
    return tower.requires_grad_(False).eval()


def weight_map(model: Model) -> dict[str, str]:
    """The file of each weight."""
    named = stored_fields(model).get("transformers_weights")
    for name in [named] if named else _IN_ORDER_OF_PREFERENCE:
        if path := cached_file(model, name, _raise_exceptions_for_missing_entries=False):
            break
    else:
        raise FileNotFoundError(f"{model} lacks {named or ', '.join(_IN_ORDER_OF_PREFERENCE)}")
    if not name.endswith(".index.json"):
        with open_weights(model, name) as tensors:
            return dict.fromkeys(tensors, name)
    try:
        return _Index.model_validate_json(Path(path).read_bytes()).weight_map
    except ValidationError as error:
        raise ValueError(f"{path} is not an index of weights: {one_line(error)}") from None


@contextmanager
def open_weights(model: Model, file: str) -> Iterator[dict[str, Callable[[], Tensor]]]:
    """For each weight in the file, a function that reads it."""
    if Path(model).is_dir() and not Path(model, file).is_file():
        raise FileNotFoundError(f"{model} lacks {file}")
    path = cached_file(model, file)
    if not file.endswith(".safetensors"):
        weights = _unpickled(path)
        yield {key: weight.contiguous for key, weight in weights.items() if isinstance(weight, Tensor)}
        return
    try:
        with safe_open(path, framework="pt") as tensors:
            yield {key: partial(tensors.get_tensor, key) for key in tensors.keys()}  # noqa: SIM118 - not a dict
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or not a safetensors file: {error}") from None


def _unpickled(path: str) -> dict[str, Any]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path)))
    except PermissionError:
        raise
    except Exception as error:  # unpickling can fail in any way, and torch's message advises running the file's code
        raise ValueError(f"{path} is truncated, or holds more than weights; no code in it is run") from error


def _name_in(tower: str, key: str) -> str | None:
    """A weight's name within the tower, if it is one of the tower's."""
    key = key.replace("multi_modal_projector.linear_", f"{AUDIO}.proj")  # transformers' layout of Qwen3-ASR
    match = re.fullmatch(rf"(?:thinker\.)?(?:model\.)?{tower}\.(.+)", key)
    return match[1] if match else None


def _checked(key: str, tensor: Tensor, wanted: Tensor) -> Tensor:
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        raise ValueError(f"{key} is quantised ({tensor.dtype}); serve the model with vLLM, or use its unquantised form")
    if tensor.shape != wanted.shape:
        raise ValueError(f"{key} has shape {list(tensor.shape)}, but config.json implies {list(wanted.shape)}")
    return tensor
