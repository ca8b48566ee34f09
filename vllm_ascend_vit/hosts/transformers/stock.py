"""transformers' own towers, to compare ours with."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_vit.models import kind_of, shape_from_config
from vllm_ascend_vit.planning.plan import Grid
from vllm_ascend_vit.planning.shape import AudioShape
from vllm_ascend_vit.tower.rows import window_order_of_tokens


def stock_embeddings(tower: Any, values: Tensor, grids: Sequence[Grid]) -> Tensor:
    """In our layout."""
    shape = shape_from_config(tower.config)
    weight = tower.get_parameter(kind_of(shape).float_weight)
    values, sizes = values.to(weight.device, weight.dtype), torch.tensor(grids, device=weight.device)
    if not isinstance(shape, AudioShape):
        output = tower(values, grid_thw=sizes)
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)

    def within_windows(_: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return arguments, options | {"attention_mask": tower._prepare_attention_mask(*arguments)}

    with ExitStack() as hooks:
        # Older transformers has this mask but never applies it, so only its flash attention keeps to the windows.
        # Our forward pass keeps to them too, and a hook would turn it off.
        unmasked = hasattr(tower, "_prepare_attention_mask") and "forward" not in vars(tower)
        for layer in tower.layers if unmasked else ():
            hooks.enter_context(layer.register_forward_pre_hook(within_windows, with_kwargs=True))
        return tower(values, feature_lens=sizes[:, 0]).last_hidden_state


def trace_stock(
    tower: Any, values: Tensor, grids: Sequence[Grid], read: Callable[[Tensor], Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The embeddings, and what `read` makes of the patches after each block, one row a token in input order."""
    shape, seen = shape_from_config(tower.config), []

    def record(_: Any, __: Any, output: Any) -> None:
        seen.append(read(output[0] if isinstance(output, tuple) else output))

    with ExitStack() as hooks:
        for block in tower.layers if isinstance(shape, AudioShape) else tower.blocks:
            hooks.enter_context(block.register_forward_hook(record))
        embeddings = stock_embeddings(tower, values, grids)
    in_input_order = window_order_of_tokens(grids, shape, embeddings.device).argsort()
    return embeddings, [rows[in_input_order] for rows in seen]
