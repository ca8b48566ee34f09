"""The MoE models' experts. Importing this module registers them under the names of vLLM's C++ operators."""

import torch
from torch import Tensor
from torch.nn import functional as F


@torch.library.custom_op("_C::prepack_moe_weight", mutates_args=["packed"])
def prepack_moe_weight(weight: Tensor, packed: Tensor, isa: str) -> None:
    packed.copy_(weight)


@torch.library.custom_op("_C::cpu_fused_moe", mutates_args=["output"])
def cpu_fused_moe(
    output: Tensor,
    hidden: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    skip_weighted: bool,
    activation: str,
    isa: str,
) -> None:
    if activation != "silu" or gate_up_bias is not None or down_bias is not None or skip_weighted:
        raise NotImplementedError("The CPU stand-in supports only SiLU experts with no bias, weighted on output")
    total = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
        gate, up = F.linear(hidden[tokens], gate_up[expert]).chunk(2, -1)
        total.index_add_(0, tokens, F.linear(F.silu(gate) * up, down[expert]) * topk_weights[tokens, choices, None])
    output.copy_(total)
