"""vllm-ascend's quantised layers, when every rank holds all of their weights.

Its methods ask the tensor-parallel group, not the layer, for the rank, and add a row-parallel layer's integer bias on
the first rank only: they expect the ranks' results to be summed. A whole layer is the first rank's case.
"""

from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from vllm.distributed import get_tp_group


def keep_layers_whole(tower: nn.Module) -> None:
    """Call it before the weights load. It serves the host's forward pass as well as ours."""
    for layer in tower.modules():
        method = getattr(layer, "quant_method", None)
        if any(base.__name__ == "AscendLinearMethod" for base in type(method).__mro__):
            _act_as_first_rank(method)


def _act_as_first_rank(method: Any) -> None:
    """Each layer has a method of its own, which hands the work to a scheme such as W8A8."""
    scheme, process = method.quant_method, method.process_weights_after_loading

    def apply(layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return scheme.apply(layer, x, bias, tp_rank=0)

    def process_weights_after_loading(layer: nn.Module) -> None:
        with patch.object(get_tp_group(), "rank_in_group", 0):  # the 310P's W8A8SC clears the other ranks' bias here
            process(layer)

    method.apply, method.process_weights_after_loading = apply, process_weights_after_loading
