"""Ranks that plan from different inputs would deadlock or mix up patches, so they compare inputs first."""

import zlib
from hashlib import blake2b
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_ascend_vit.collectives import gather_and_unpad, rank_and_size

_PERIODS = (1021, 1019)  # primes, so that no row or picture repeats with them


def require_agreement(
    facts: dict[str, Any], group: ProcessGroup | None, device: torch.device, vote: bool = False
) -> bool:
    """Raise on every rank unless all hold the same facts. Returns whether any rank's `vote` is true.

    It is one message of eight bytes, and on a gloo group it never touches the accelerator.
    """
    _, ranks = rank_and_size(group)
    if ranks == 1:
        return vote
    texts = {name: repr(value) for name, value in facts.items()}
    digest = int.from_bytes(blake2b(repr(texts).encode(), digest_size=7).digest(), "little")
    mine = torch.tensor([2 * digest + vote], device="cpu" if "gloo" in dist.get_backend(group) else device)
    messages = gather_and_unpad(mine, ranks, group).tolist()
    if all(message // 2 == digest for message in messages):
        return any(message % 2 for message in messages)
    everyone: list[Any] = [None] * ranks
    dist.all_gather_object(everyone, texts, group=group)
    first = everyone[0]
    rank, other = next((rank, other) for rank, other in enumerate(everyone) if other != first)
    name = next(name for name in (*first, *other) if first.get(name) != other.get(name))
    raise ValueError(
        f"the ranks differ in {name}: rank 0 has {first.get(name)!s:.200}, but rank {rank} has {other.get(name)!s:.200}"
    )


def checksum(values: Tensor) -> int:
    """Of a tensor's bytes, at the speed of its own device's memory. Every device gives the same.

    The bytes are laid out in rows of each period, and the columns added up as integers. That shows any one change, and
    any exchange of two parts unless their distance is a multiple of both periods.
    """
    if not values.numel():
        return 0
    data = values.detach().contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    pieces = []
    for period in _PERIODS:
        if whole := len(data) - len(data) % (8 * period):
            pieces.append(data[:whole].view(torch.int64).view(-1, period).sum(dim=0).view(torch.uint8))
        if whole < len(data):
            pieces.append(data[whole:])
    return zlib.crc32(torch.cat(pieces).cpu().numpy().data)
