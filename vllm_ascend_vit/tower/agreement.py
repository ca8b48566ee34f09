"""Ranks that plan from different inputs would deadlock or mix up patches, so they compare inputs first."""

from hashlib import blake2b
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from vllm_ascend_vit.collectives import gather_and_unpad, rank_and_size


def require_agreement(facts: dict[str, Any], group: ProcessGroup | None, device: torch.device) -> None:
    """Raise on every rank unless all hold the same facts. On a gloo group this never touches the accelerator."""
    _, ranks = rank_and_size(group)
    if ranks == 1:
        return
    texts = {name: repr(value) for name, value in facts.items()}
    digest = int.from_bytes(blake2b(repr(texts).encode(), digest_size=7).digest(), "little")
    mine = torch.tensor([digest], device="cpu" if "gloo" in dist.get_backend(group) else device)
    if len(set(gather_and_unpad(mine, ranks, group).tolist())) == 1:
        return
    everyone: list[Any] = [None] * ranks
    dist.all_gather_object(everyone, texts, group=group)
    first = everyone[0]
    rank, other = next((rank, other) for rank, other in enumerate(everyone) if other != first)
    name = next(name for name in (*first, *other) if first.get(name) != other.get(name))
    raise ValueError(
        f"the ranks differ in {name}: rank 0 has {first.get(name)!s:.200}, but rank {rank} has {other.get(name)!s:.200}"
    )
