"""The kernels that one tower runs with."""

import torch
from torch.distributed import ProcessGroup

from vllm_ascend_vit.devices.base import Candidate, TowerSpec
from vllm_ascend_vit.ops.selfcheck import select
from vllm_ascend_vit.planning.shape import TANH_GELU, TowerShape
from vllm_ascend_vit.settings import OpName


def tower_ops(shape: TowerShape) -> list[OpName]:
    ops: list[OpName] = ["attention", "rotary_pack", shape.norm_op]
    return [*ops, "gelu"] if shape.activation == TANH_GELU else ops


class TowerKernels(dict[OpName, Candidate]):
    @classmethod
    def choose(
        cls, shape: TowerShape, dtype: torch.dtype, device: torch.device, group: ProcessGroup | None
    ) -> "TowerKernels":
        spec = TowerSpec(dtype, shape.heads, shape.head_size)
        return cls({op: select(op, spec, device, group).chosen for op in tower_ops(shape)})

    def __str__(self) -> str:
        """In the form that pins them."""
        return ",".join(f"{op}={candidate.name}" for op, candidate in self.items())
