"""Our collectives on vLLM's tensor-parallel group, as operators that a compiled graph does not look into.

All arithmetic on the token count stays inside them. vLLM takes the first integer that reaches a piece of its graph for
the step's length, so no shard's length may pass between pieces. The group is looked up in each call, since vllm-ascend
can replace it.
"""

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from vllm_ascend_vit import collectives


@torch.library.custom_op("vllm_ascend_vit::shard", mutates_args=())
def shard(x: Tensor) -> Tensor:
    """A copy of this rank's rows."""
    return collectives.pad_and_shard(x, get_tp_group().device_group).clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("vllm_ascend_vit::reduce_scatter", mutates_args=())
def reduce_scatter(partial: Tensor, features: Tensor | None = None) -> Tensor:
    """This rank's rows of the sum of all ranks' `partial`, plus its rows of `features`, which all hold in full."""
    group = get_tp_group().device_group
    total = collectives.reduce_scatter(partial, group)
    return total if features is None else total.add_(collectives.pad_and_shard(features, group))


@torch.library.custom_op("vllm_ascend_vit::all_gather", mutates_args=())
def all_gather(rows: Tensor, tokens: int) -> Tensor:
    return collectives.all_gather(rows, tokens, get_tp_group().device_group)


def _fake_shard(x: Tensor, features: Tensor | None = None) -> Tensor:
    return x.new_empty(collectives.shard_length(x.shape[0], get_tp_group().world_size), x.shape[1])


shard.register_fake(_fake_shard)
reduce_scatter.register_fake(_fake_shard)
all_gather.register_fake(lambda rows, tokens: rows.new_empty(tokens, rows.shape[1]))
