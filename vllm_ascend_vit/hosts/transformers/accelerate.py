"""Put our forward pass into a transformers model."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from vllm_ascend_vit.hosts.transformers.adapter import Adapter

ModelT = TypeVar("ModelT", bound=nn.Module)

_VISION_MODELS = {"Qwen3VLVisionModel", "Qwen3VLMoeVisionModel"}


def accelerate(model: ModelT, group: ProcessGroup | None = None) -> ModelT:
    """Run the vision tower of a Qwen3-VL model over the ranks of `group`. Changes the model in place and returns it.

    Every rank must hold the same weights and make the same calls.
    """
    towers = [module for module in model.modules() if _VISION_MODELS & {kind.__name__ for kind in type(module).__mro__}]
    if not towers:
        raise ValueError(f"{type(model).__name__} has no Qwen3-VL vision tower")
    for visual in towers:
        if len(devices := {str(weight.device) for weight in visual.parameters()}) > 1:
            raise ValueError(f"the vision tower must be on one device, but is on {', '.join(sorted(devices))}")
        visual.forward = _Forward(visual, group)
    return model


class _Forward(Adapter):
    def __call__(self, hidden_states: Tensor, grid_thw: Any, **options: Any) -> Any:  # type: ignore[override]
        visual, shape = self.visual, self.runner.shape
        wants_layers = any(
            options.get(name, getattr(visual.config, name, False))
            for name in ("output_hidden_states", "output_attentions")
        )
        wants_gradients = torch.is_grad_enabled() and (
            hidden_states.requires_grad or any(weight.requires_grad for weight in visual.parameters())
        )
        if wants_layers or wants_gradients:  # we keep neither
            return type(visual).forward(visual, hidden_states, grid_thw, **options)

        result = super().__call__(hidden_states, grid_thw, [self.patches_after(shape.depth - 1)])
        embeddings, patches = result.tensor_split([shape.embedding_size], dim=1)
        tokens, *deepstack = (columns.contiguous() for columns in embeddings.split(shape.out_size, dim=1))
        output = BaseModelOutputWithDeepstackFeatures(
            last_hidden_state=patches.reshape(-1, shape.width), pooler_output=tokens, deepstack_features=deepstack
        )
        return output.to_tuple() if options.get("return_dict") is False else output
