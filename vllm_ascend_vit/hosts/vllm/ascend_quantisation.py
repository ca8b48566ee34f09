"""vllm-ascend's quantised layers, when every rank holds all of their weights.

Its schemes ask the tensor-parallel group, not the layer, how a row-parallel layer is split. Static W8A8 then adds its
bias on the first rank only, and W4A8 makes room for one rank's slice of it. So they are shown a group of one.
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import RowParallelLinear


def keep_layers_whole(tower: nn.Module) -> None:
    """Call it before the weights load. It serves the host's forward pass as well as ours."""
    for layer in tower.modules():
        if isinstance(layer, RowParallelLinear) and type(layer.quant_method).__name__ == "AscendLinearMethod":
            _quantise_alone(layer)


def _alone() -> AbstractContextManager[Any]:
    return patch.multiple(get_tp_group(), rank_in_group=0, world_size=1)


def _quantise_alone(layer: Any) -> None:
    with _alone():
        method = layer.quant_method = layer.quant_config.get_quant_method(layer, prefix=layer.prefix)
        method.create_weights(
            layer=layer,
            input_size_per_partition=layer.input_size,
            output_partition_sizes=[layer.output_size],
            input_size=layer.input_size,
            output_size=layer.output_size,
            params_dtype=layer.params_dtype,
            weight_loader=layer.weight_loader,
        )
    scheme, process = method.quant_method, method.process_weights_after_loading

    def process_weights_after_loading(layer: nn.Module) -> None:
        with _alone():
            process(layer)

    def apply(layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return scheme.apply(layer, x, bias, tp_rank=0)

    method.process_weights_after_loading, method.apply = process_weights_after_loading, apply
