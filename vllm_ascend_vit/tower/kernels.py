"""The kernels that one tower runs with."""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.devices.base import Candidate, TowerSpec
from vllm_ascend_vit.ops.selfcheck import REFERENCE, dtype_obstacle, pinned, require_supported_dtype, select
from vllm_ascend_vit.planning.heads import piece_heads
from vllm_ascend_vit.planning.shape import TANH_GELU, TowerShape
from vllm_ascend_vit.settings import OpName


def tower_ops(shape: TowerShape) -> list[OpName]:
    ops: list[OpName] = ["attention", "rotary_pack", shape.norm_op]
    return [*ops, "gelu"] if shape.activation == TANH_GELU else ops


def tower_spec(shape: TowerShape, dtype: torch.dtype, ranks: int = 1) -> TowerSpec:
    return TowerSpec(dtype, shape.heads, shape.head_size, piece_heads(shape.heads, ranks))


def _wants_fused_attention(device: torch.device) -> bool:
    return device_for(device).needs_fused_attention and not pinned("attention")


def attention_obstacle(shape: TowerShape, dtype: torch.dtype, device: torch.device) -> str | None:
    """Why a server should keep its own tower on this device, or None. Launches nothing."""
    if obstacle := dtype_obstacle(dtype):
        return obstacle
    if not _wants_fused_attention(device):
        return None
    offered = device_for(device).candidates("attention", tower_spec(shape, dtype))
    if any(not candidate.missing for candidate in offered):
        return None
    if offered:
        return f"listing this {device.type}'s fused attentions raised {offered[0].missing!r}"
    return f"this {device.type} offers no fused attention for {shape.heads} heads of {shape.head_size} in {dtype}"


class TowerKernels(dict[OpName, Candidate]):
    @classmethod
    def choose(
        cls, shape: TowerShape, dtype: torch.dtype, device: torch.device, group: ProcessGroup | None
    ) -> "TowerKernels":
        require_supported_dtype(dtype)
        spec, kernels = tower_spec(shape, dtype, 1 if group is None else dist.get_world_size(group)), cls()
        for op in tower_ops(shape):
            kernels[op] = select(op, spec, device, group).chosen
            spec = replace(spec, padded_head_size=kernels["attention"].padded_head_size)
        return kernels

    def obstacle(self, device: torch.device) -> str | None:
        """`attention_obstacle`, now that the self-check has run. The same on every rank."""
        if _wants_fused_attention(device) and self["attention"].name == REFERENCE:
            return f"no fused attention passed the self-check on this {device.type}"
        return None

    def __str__(self) -> str:
        """In the form that pins them."""
        return ",".join(f"{op}={candidate.name}" for op, candidate in self.items())
