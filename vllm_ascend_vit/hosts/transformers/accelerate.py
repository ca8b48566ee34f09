"""Put our forward pass into a transformers model."""

import logging
import sys
from abc import ABC, abstractmethod
from inspect import signature
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.distributed import ProcessGroup
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vllm_ascend_vit.devices import DEVICES
from vllm_ascend_vit.hosts.transformers.adapter import Adapter
from vllm_ascend_vit.hosts.transformers.blueprint import Blueprint
from vllm_ascend_vit.models import MODEL_TYPES, shape_from_config
from vllm_ascend_vit.models.family import AUDIO
from vllm_ascend_vit.ops.selfcheck import TOLERANCES
from vllm_ascend_vit.tower.rows import window_order_of_tokens
from vllm_ascend_vit.tower.spectrogram import unpadded_grids

logger = logging.getLogger(__name__)

ModelT = TypeVar("ModelT", bound=nn.Module)

# Options of the stock forward pass that ours does not have.
_OPTIONS = ("output_hidden_states", "output_attentions", "is_causal", "debug_io")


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
    """Ours where it computes what transformers' would, and otherwise transformers'. All ranks choose alike."""

    def __init__(self, tower: Any, kind: Any, group: ProcessGroup | None) -> None:
        self.adapter, self._kind = Adapter(tower, group), kind
        self._blueprint: Blueprint | None = Blueprint(kind, tower.config)
        earlier = vars(tower).get("forward")
        self._users_forward: Any = earlier._users_forward if isinstance(earlier, _Forward) else earlier
        self._reported: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_blueprint": None}  # it holds only for this version of transformers

    @abstractmethod
    def _run(self, values: Tensor, sizes: Any) -> Any:
        """From the stock forward's first two arguments to its output."""

    def _takes(self, values: Tensor, sizes: Any) -> bool:
        return True

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        tower = self.adapter.tower
        if (output := self._ours(arguments, options)) is not None:
            return output.to_tuple() if options.get("return_dict", tower.config.return_dict) is False else output
        if self._users_forward is not None:
            return self._users_forward(*arguments, **options)
        return type(tower).forward(tower, *arguments, **options)

    @torch.compiler.disable  # it plans on the host from each batch's sizes, which no graph can hold
    def _ours(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        tower, runner = self.adapter.tower, self.adapter.runner
        inputs = self._inputs(arguments, options)
        with runner.turn:
            if runner.agree({}, next(tower.parameters()).device, vote=inputs is None) or inputs is None:
                return None
            return self._run(*inputs)

    def _inputs(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Tensor, Any] | None:
        """`_run`'s arguments, unless this rank needs transformers' forward pass."""
        tower = self.adapter.tower
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in tower.parameters()):
            return None
        if obstacle := self._obstacle():
            if obstacle != self._reported:
                logger.warning("vllm-ascend-vit leaves %s to transformers: %s", self._kind.__name__, obstacle)
            self._reported = obstacle
            return None
        call = signature(self._kind.forward).bind(tower, *arguments, **options)
        call.apply_defaults()
        _, values, sizes, *_ = call.args
        wants_gradients = (torch.is_grad_enabled() and values.requires_grad) or unpack_dual(values).tangent is not None
        wants_options = any(options.get(name, getattr(tower.config, name, False)) for name in _OPTIONS)
        gives_tables = any(isinstance(x, Tensor) for x in call.kwargs.values())  # such as positions of the caller's own
        if wants_gradients or wants_options or gives_tables or not self._takes(values, sizes):
            return None
        return values, sizes

    def _obstacle(self) -> str | None:
        tower, shape = self.adapter.tower, self.adapter.runner.shape
        if self._users_forward is not None:
            return "it has its own forward"
        if shape_from_config(tower.config) != shape:
            return "its configuration has changed"
        if list(shape.deepstack) != [block for block in range(shape.depth) if block in shape.deepstack]:
            return "its deepstack levels do not follow its blocks"
        self._blueprint = self._blueprint or Blueprint(self._kind, tower.config)
        if departure := self._blueprint.departure(tower):
            return departure
        weight = self.adapter.weight()
        dtype, device = weight.dtype, weight.device.type
        if dtype not in TOLERANCES or device not in DEVICES:
            return f"it is {dtype} on {device}"
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != dtype:
            return f"autocast would compute in {torch.get_autocast_dtype(device)}"
        return None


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
    """`values` is [recordings, mel bins, steps], and `sizes` its mask."""

    def _takes(self, values: Tensor, sizes: Tensor) -> bool:
        mask, steps = sizes.cpu().bool(), values.shape[2]
        padded_at_the_end = torch.equal(mask, torch.arange(steps) < mask.sum(dim=1, keepdim=True))
        return padded_at_the_end and steps % (2 * self.adapter.tower.n_window) == 0

    def _run(self, values: Tensor, sizes: Tensor) -> Any:
        grids = [(length, values.shape[2]) for length in sizes.bool().sum(dim=1).tolist()]
        patches = self.adapter(values.transpose(0, 1).flatten(1), grids)
        return BaseModelOutputWithPooling(last_hidden_state=patches)


_FORWARDS: dict[str, Any] = {kind.padded_encoder: _PaddedAudio for kind in MODEL_TYPES.values() if kind.padded_encoder}
_FORWARDS |= {
    name: _Audio if which == AUDIO else _Vision for kind in MODEL_TYPES.values() for which, name in kind.towers.items()
}
