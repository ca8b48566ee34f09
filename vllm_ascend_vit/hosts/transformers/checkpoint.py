"""Read one tower's weights from a checkpoint, in a folder or on the hub."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from vllm_ascend_vit.hosts.transformers.config import Model, load_config
from vllm_ascend_vit.hosts.transformers.models import AUDIO, VISION


def load_tower(model: Model, dtype: torch.dtype, device: torch.device, which: str = VISION) -> Any:
    """transformers' tower. Files that hold none of its weights are neither opened nor downloaded."""
    config = load_config(model)
    tower_config = config.tower(which, model)
    tower = empty_tower(config.kind.load(config.kind.towers[which]), tower_config, device)
    wanted, weights = tower.state_dict(), {}
    files = {file for key, file in weight_map(model).items() if _name_in(which, key)} or {SAFE_WEIGHTS_NAME}
    for file in sorted(files):
        with open_weights(model, file) as tensors:
            for key in tensors.keys():  # noqa: SIM118 - not a dict
                if (name := _name_in(which, key)) in wanted:
                    weights[name] = _checked(key, tensors.get_tensor(key), wanted[name]).to(device, dtype, copy=True)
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
    """The file of each weight; empty if the checkpoint is a single file."""
    index = cached_file(model, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(index).read_bytes())["weight_map"] if index else {}


@contextmanager
def open_weights(model: Model, file: str) -> Iterator[Any]:
    if Path(model).is_dir() and not Path(model, file).is_file():
        raise FileNotFoundError(f"{model} lacks {file}")
    path = cached_file(model, file)
    try:
        with safe_open(path, framework="pt") as tensors:
            yield tensors
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or not a safetensors file: {error}") from None


def _name_in(tower: str, key: str) -> str | None:
    """A weight's name within the tower, if it is one of the tower's."""
    key = key.replace("multi_modal_projector.linear_", f"{AUDIO}.proj")  # transformers' layout of Qwen3-ASR
    match = re.fullmatch(rf"(?:thinker\.)?(?:model\.)?{tower}\.(.+)", key)
    return match[1] if match else None


def _checked(key: str, tensor: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        raise ValueError(
            f"{key} is quantised ({tensor.dtype}); load the model in its host and use `accelerate` or vLLM"
        )
    if tensor.shape != wanted.shape:
        raise ValueError(f"{key} has shape {list(tensor.shape)}, but config.json implies {list(wanted.shape)}")
    return tensor
