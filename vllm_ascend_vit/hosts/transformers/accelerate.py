"""Put our forward pass into a transformers model."""

import sys
from abc import ABC, abstractmethod
from inspect import signature
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vllm_ascend_vit.hosts.transformers.adapter import Adapter
from vllm_ascend_vit.hosts.transformers.models import ASR_ENCODER, AUDIO, MODEL_TYPES
from vllm_ascend_vit.tower.rows import window_order_of_tokens
from vllm_ascend_vit.tower.spectrogram import unpadded_grids

ModelT = TypeVar("ModelT", bound=nn.Module)


def accelerate(model: ModelT, group: ProcessGroup | None = None) -> ModelT:
    """Run a model's vision tower and audio encoder over the ranks of `group`. Changes it in place and returns it.

    Every rank must hold the same weights and make the same calls.
    """
    towers = [
        (module, kind) for module in model.modules() for kind in type(module).__mro__ if kind.__name__ in _FORWARDS
    ]
    if not towers:
        raise ValueError(f"{type(model).__name__} has no vision tower or audio encoder of a supported model")
    for tower, kind in towers:
        if len(devices := {str(weight.device) for weight in tower.parameters()}) > 1:
            raise ValueError(f"{kind.__name__} must be on one device, but is on {', '.join(sorted(devices))}")
        tower.forward = _FORWARDS[kind.__name__](tower, kind, group)
    return model


class _Forward(ABC):
    def __init__(self, tower: Any, kind: Any, group: ProcessGroup | None) -> None:
        self.adapter, self._kind = Adapter(tower, group), kind

    @abstractmethod
    def _run(self, values: Tensor, sizes: Any) -> Any:
        """From the stock forward's first two arguments to its output, or None if only that can take them."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        tower = self.adapter.tower
        _, values, sizes, *_ = signature(self._kind.forward).bind(tower, *arguments, **options).args
        wants_layers = any(
            options.get(name, getattr(tower.config, name, False))
            for name in ("output_hidden_states", "output_attentions")
        )
        wants_gradients = torch.is_grad_enabled() and (
            values.requires_grad or any(weight.requires_grad for weight in tower.parameters())
        )
        output = None if wants_layers or wants_gradients else self._run(values, sizes)  # we keep neither
        if output is None:
            return type(tower).forward(tower, *arguments, **options)
        return output.to_tuple() if options.get("return_dict") is False else output


class _Vision(_Forward):
    def _run(self, values: Tensor, sizes: Any) -> Any:
        shape = self.adapter.runner.shape
        result = self.adapter(values, sizes, [self.adapter.patches_after(shape.depth - 1)])
        embeddings, patches = result.tensor_split([shape.embedding_size], dim=1)
        tokens, *deepstack = (columns.contiguous() for columns in embeddings.split(shape.out_size, dim=1))
        if shape.window_side and len(patches):
            patches = patches[window_order_of_tokens(torch.as_tensor(sizes).tolist(), shape, patches.device)]
        fields = {"last_hidden_state": patches.reshape(-1, shape.width), "pooler_output": tokens}
        if hasattr(self.adapter.tower, "deepstack_merger_list"):
            with_deepstack = sys.modules[self._kind.__module__].BaseModelOutputWithDeepstackFeatures
            return with_deepstack(**fields, deepstack_features=deepstack)
        return BaseModelOutputWithPooling(**fields)


class _Audio(_Forward):
    def _run(self, values: Tensor, sizes: Tensor) -> Any:
        tokens = self.adapter(values, unpadded_grids(sizes))
        return BaseModelOutputWithPooling(last_hidden_state=tokens, pooler_output=tokens)


class _PaddedAudio(_Forward):
    def _run(self, values: Tensor, sizes: Tensor) -> Any:
        """`values` is [recordings, mel bins, steps], and `sizes` its mask."""
        mask, steps = sizes.cpu().bool(), values.shape[2]
        lengths = mask.sum(dim=1)
        padded_at_the_end = torch.equal(mask, torch.arange(steps) < lengths[:, None])
        if not padded_at_the_end or steps % (2 * self.adapter.tower.n_window):
            return None
        patches = self.adapter(values.transpose(0, 1).flatten(1), [(length, steps) for length in lengths.tolist()])
        return BaseModelOutputWithPooling(last_hidden_state=patches)


_FORWARDS: dict[str, Any] = {ASR_ENCODER: _PaddedAudio} | {
    name: _Audio if which == AUDIO else _Vision for kind in MODEL_TYPES.values() for which, name in kind.towers.items()
}
