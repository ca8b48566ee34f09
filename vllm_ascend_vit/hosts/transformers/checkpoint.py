"""Read the vision part of a Qwen3-VL checkpoint, from a folder or the hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, Qwen3VLVisionModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

MODEL_TYPES = ("qwen3_vl", "qwen3_vl_moe")
_PREFIXES = ("model.visual.", "visual.")

Model = str | PathLike[str]


def require_supported(config: Any, name: object) -> None:
    if config.model_type not in MODEL_TYPES:
        raise ValueError(f"{name} is a {config.model_type} model; supported are {', '.join(MODEL_TYPES)}")


def load_config(model: Model) -> Any:
    path = Path(model)
    if (path.is_absolute() or path.exists() or str(model).startswith(".")) and not (path / "config.json").is_file():
        raise FileNotFoundError(f"{model} is not a checkpoint folder: it has no config.json")
    config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    require_supported(config, model)
    return config


def load_visual(model: Model, dtype: torch.dtype, device: torch.device) -> Any:
    """transformers' vision model. Files that hold none of its weights are neither opened nor downloaded."""
    visual = empty_visual(load_config(model).vision_config, device)
    wanted, weights = visual.state_dict(), {}
    files = {file for key, file in weight_map(model).items() if _vision_name(key)} or {SAFE_WEIGHTS_NAME}
    for file in sorted(files):
        with open_weights(model, file) as tensors:
            for key in tensors.keys():  # noqa: SIM118 - not a dict
                if (name := _vision_name(key)) in wanted:
                    weights[name] = _checked(key, tensors.get_tensor(key), wanted[name]).to(device, dtype, copy=True)
    if missing := [name for name in wanted if name not in weights]:
        raise ValueError(f"{model} lacks {len(missing)} of the vision tower's weights, such as visual.{missing[0]}")
    visual.load_state_dict(weights, assign=True)
    return visual


def empty_visual(config: Any, device: torch.device) -> Any:
    """A vision model for inference, waiting for a state dict to be assigned."""
    with torch.device("meta"):
        visual = Qwen3VLVisionModel._from_config(config, attn_implementation="sdpa")
    # The rotary's frequencies are buffers that no state dict holds.
    for module in visual.modules():
        if any(buffer.is_meta for buffer in module.buffers(recurse=False)):
            visual._init_weights(module.to_empty(device=device).float())
    return visual.requires_grad_(False).eval()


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


def _vision_name(key: str) -> str | None:
    return next((key.removeprefix(prefix) for prefix in _PREFIXES if key.startswith(prefix)), None)


def _checked(key: str, tensor: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        raise ValueError(
            f"{key} is quantised ({tensor.dtype}); load the model in its host and use `accelerate` or vLLM"
        )
    if tensor.shape != wanted.shape:
        raise ValueError(f"{key} has shape {list(tensor.shape)}, but config.json implies {list(wanted.shape)}")
    return tensor
