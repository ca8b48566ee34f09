"""What `doctor` runs on each rank."""

from dataclasses import replace
from importlib import import_module
from math import isfinite

import torch
from torch import Tensor

from vllm_ascend_vit.collectives import all_to_all_3d, gather_and_unpad, pad_and_shard
from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.devices.base import MropeSpec, TowerSpec
from vllm_ascend_vit.models import MODEL_TYPES
from vllm_ascend_vit.ops.selfcheck import select
from vllm_ascend_vit.settings import OpName
from vllm_ascend_vit.tools.checking.findings import REPORT_IT, Finding, Trial
from vllm_ascend_vit.tools.checking.privacy import anonymous
from vllm_ascend_vit.tools.ranks import Rank

_HEAD_SIZE = 72


def device(rank: Rank, name: str) -> Finding:
    kind = device_for(rank.device)
    torch.ones(1, device=rank.device).item()
    facts = (f"{rank.count} rank(s) on {kind.name()}", kind.toolkit(), kind.collective_backend)
    return Finding(name, ", ".join(filter(None, facts)))


def host(rank: Rank, name: str) -> Finding:
    kind = MODEL_TYPES["qwen3_vl"]
    import_module("vllm_ascend_vit.hosts.transformers.config").load_class(kind, kind.rotary)
    return Finding(name, "transformers' Qwen3-VL loads")


def kernels(rank: Rank, op: OpName, spec: TowerSpec | MropeSpec) -> Finding:
    if op == "rotary_pack" and isinstance(spec, TowerSpec):  # each op is probed alone, so expect the widest padding
        attentions = device_for(rank.device).candidates("attention", spec)
        spec = replace(spec, padded_head_size=max((one.padded_head_size or 0 for one in attentions), default=None))
    selection = select(op, spec, rank.device, rank.group)
    trials = [
        Trial(
            outcome.name,
            outcome.name == selection.chosen.name,
            outcome.error if isfinite(outcome.error) else None,
            outcome.seconds if isfinite(outcome.seconds) else None,
            outcome.failure and anonymous(outcome.failure),
        )
        for outcome in selection.outcomes
    ]
    if any(trial.failure for trial in trials):
        advice = f"A dropped candidate is never used, so results are right but may come slower. {REPORT_IT}"
        return Finding(op, selection.chosen.name, "warning", advice, trials)
    return Finding(op, selection.chosen.name, candidates=trials)


def exchange(rank: Rank, name: str, dtype: torch.dtype, lengths: list[int], heads: int) -> Finding:
    """Each direction is held against the answer on its own: two errors can cancel in a round trip."""
    whole = _known(sum(lengths), heads, _HEAD_SIZE, dtype=dtype)
    by_rows, by_heads = whole.split(lengths)[rank.index], whole.tensor_split(rank.count, dim=1)[rank.index]
    for to_heads, given, wanted in ((True, by_rows, by_heads), (False, by_heads, by_rows)):
        got = all_to_all_3d(given.to(rank.device), to_heads, rank.group, seq_lens=lengths, num_heads=heads)
        _require_equal(got, wanted, f"on rank {rank.index}, {'rows to heads' if to_heads else 'heads to rows'}")
    return Finding(name, f"{whole.numel():,} elements arrive in place, both ways")


def gather(rank: Rank, name: str, dtype: torch.dtype) -> Finding:
    whole = _known(256 * rank.count + 1, 1024, dtype=dtype)
    got = gather_and_unpad(pad_and_shard(whole.to(rank.device), rank.group), len(whole), rank.group)
    _require_equal(got, whole, f"on rank {rank.index}")
    return Finding(name, f"{whole.numel():,} elements arrive in place")


def _known(*size: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(size, generator=torch.Generator().manual_seed(0)).to(dtype)


def _require_equal(got: Tensor, wanted: Tensor, where: str) -> None:
    wrong = (got.cpu() != wanted).nonzero()
    if len(wrong):
        raise ValueError(f"{where}: {len(wrong):,} of {wanted.numel():,} elements are wrong, first {wrong[0].tolist()}")
