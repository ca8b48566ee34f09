"""The kernels that one tower runs with."""

from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from vllm_ascend_vit.devices.base import Candidate, TowerSpec
from vllm_ascend_vit.ops.selfcheck import select
from vllm_ascend_vit.settings import OpName

TOWER_OPS: tuple[OpName, ...] = ("attention", "rotary_pack", "add_layer_norm", "gelu")


class TowerKernels(NamedTuple):
    attention: Candidate
    rotary_pack: Candidate
    add_layer_norm: Candidate
    gelu: Candidate

    @classmethod
    def choose(cls, spec: TowerSpec, device: torch.device, group: ProcessGroup | None) -> "TowerKernels":
        return cls(**{op: select(op, spec, device, group).chosen for op in TOWER_OPS})

    def __str__(self) -> str:
        """In the form that pins them."""
        return ",".join(f"{op}={candidate.name}" for op, candidate in self._asdict().items())
