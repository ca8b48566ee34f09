"""Whether a tower is still as transformers builds it. Our forward pass stands for that tower, and for no other.

Even a layer that we call, and do not bypass, sees tiles of one rank's rows instead of the batch. So nothing is exempt.
"""

from copy import deepcopy
from functools import cache, partial
from inspect import isfunction
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedConfig

from vllm_ascend_vit.hosts.transformers.checkpoint import empty_tower

# Attributes that are set on any model in use, and have no bearing on a result without gradients.
_STATE = {"training", "gradient_checkpointing", "name_or_path", "warnings_issued", "all_tied_weights_keys"}
_EXACT_ATTENTION = ("eager", "sdpa", "flex_attention", "flash_attention")
# These stay after a call with `output_hidden_states`, and do nothing in other calls.
_IDLE_HOOKS = "transformers.utils.output_capturing"


class _Module(NamedTuple):
    kind: type
    children: list[str]
    attributes: dict[str, Any]
    weights: dict[str, torch.Size | None]
    frequencies: Tensor | None
    """The one buffer that we do not read, but work out from the configuration."""


class Blueprint:
    """What each module of a new tower of this class and configuration is like."""

    def __init__(self, kind: Any, config: Any) -> None:
        self._modules = {
            name: _Module(
                type(module),
                list(module._modules),
                {key: _plain(value) for key, value in vars(module).items() if key[0] != "_" and key not in _STATE},
                _shapes(module),
                getattr(module, "inv_freq", None),
            )
            for name, module in empty_tower(kind, deepcopy(config), torch.device("cpu")).named_modules()
        }

    def departure(self, tower: Any) -> str | None:
        """The first thing found that was done to the tower, other than to move or cast it or to change its weights."""
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            return "there is a hook on all modules"
        kinds = set()
        for name, module in tower.named_modules(remove_duplicate=False):
            if change := _change(module, self._modules[name]) or _interception(module, is_tower=not name):
                return f"{name or 'it'} {change}"
            kinds.update(
                [(weight.dtype, weight.device) for weight in module._parameters.values() if weight is not None]
            )
        return "its weights differ in dtype or device" if len(kinds) > 1 else None


def _change(module: Any, built: _Module) -> str | None:
    if (kind := type(module)) is not built.kind:
        return f"is a {kind.__module__}.{kind.__name__}"
    if not getattr(built.kind.forward, "__globals__", {}).get("__name__", "").startswith(("torch.", "transformers.")):
        return "has a patched class"
    if [name for name, child in module._modules.items() if child is not None] != built.children:
        return "has gained or lost a module"
    attributes = vars(module)
    for name, value in built.attributes.items():
        if _plain(attributes.get(name)) != value:
            return f"has another {name}"
        if module.training and "dropout" in name and value:
            return "is training with dropout"
    if _shapes(module) != built.weights:
        return "has weights of another shape or kind"
    if built.frequencies is not None:
        found = module.inv_freq.cpu()
        if found.shape != built.frequencies.shape or not torch.allclose(
            found, built.frequencies.to(found.dtype), atol=0
        ):
            return "has other frequencies"
    return None


def _interception(module: Any, is_tower: bool) -> str | None:
    """The tower's own hooks and wrappers run around our forward pass as they do around transformers'."""
    kind: type = type(module)
    for name in vars(module).keys() & _methods(kind):
        if not (is_tower and name == "forward"):
            return f"has its own {name}"
    for hook in () if is_tower else (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if getattr(hook, "__module__", None) != _IDLE_HOOKS:
            return "has a hook"
    return None


@cache
def _methods(kind: type) -> set[str]:
    return {name for base in kind.__mro__ for name, value in vars(base).items() if isfunction(value)}


def _shapes(module: nn.Module) -> dict[str, torch.Size | None]:
    """Leaves out a weight of a special kind, such as a quantised or sharded one."""
    return {
        name: None if weight is None else weight.shape
        for name, weight in module._parameters.items()
        if weight is None or type(weight) is nn.Parameter
    }


def _plain(value: Any) -> Any:
    """In a form that `==` can compare."""
    if isinstance(value, PreTrainedConfig):
        exact = (value._attn_implementation or "eager").startswith(_EXACT_ATTENTION)
        return exact, bool(getattr(value, "is_causal", False))
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    return value.tolist() if isinstance(value, Tensor) else value
