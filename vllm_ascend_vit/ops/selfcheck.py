"""A kernel is used only after it has matched the reference on the user's device, on every rank."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from time import perf_counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.devices.base import Candidate, MropeSpec, TowerSpec
from vllm_ascend_vit.ops import reference, trials
from vllm_ascend_vit.settings import PREFIX, OpName, settings

logger = logging.getLogger(__name__)

# The relative error allowed in any one row: a few roundings of the dtype.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_CHECKED_ROWS = 75
_TIMED_CALLS = 5
_MARGIN_FOR_OURS = 1.2


class Outcome(NamedTuple):
    """How one candidate did: the worst over all ranks."""

    name: str
    error: float = inf
    seconds: float = inf
    failure: str | None = None


@dataclass(frozen=True)
class Selection:
    chosen: Candidate
    outcomes: tuple[Outcome, ...]


def require_supported_dtype(dtype: torch.dtype) -> None:
    if dtype not in TOLERANCES:
        raise ValueError(f"dtype {dtype} is not supported; use float32, bfloat16 or float16")


def select(op: OpName, spec: TowerSpec | MropeSpec, device: torch.device, group: ProcessGroup | None) -> Selection:
    """Try the device's candidates for an op. All ranks of `group` must call this together, and get the same choice."""
    require_supported_dtype(spec.dtype)
    kind = device_for(device)
    offered = kind.mrope_candidates(spec) if isinstance(spec, MropeSpec) else kind.tower_candidates(op, spec)
    plain = Candidate("reference", getattr(reference, op))
    candidates = {candidate.name: candidate for candidate in (plain, *offered)}
    pin = settings().kernels.get(op)

    with torch.inference_mode():
        trial = getattr(trials, op)
        truth = [call() for call in trial(plain, spec, _CHECKED_ROWS, trials.Inputs(torch.device("cpu"), widen=True))]
        tried = [candidate for candidate in candidates.values() if pin in (None, candidate.name)]
        mine = [_try(candidate, trial, spec, device, truth, timed=len(tried) > 1) for candidate in tried]
    outcomes = _worst_over_ranks(mine, group)

    passed = [outcome for outcome in outcomes if not outcome.failure]
    if not passed:
        causes = "; ".join(f"{outcome.name} {outcome.failure}" for outcome in outcomes)
        if pin:
            causes = causes or f"the candidates here are {', '.join(candidates)}"
            raise ValueError(f"{PREFIX}KERNELS pins {op}={pin}, but {causes}")
        raise RuntimeError(f"no kernel for {op} works on {device}: {causes}")
    if group is None or dist.get_rank(group) == 0:
        for outcome in outcomes:
            if outcome.failure:
                logger.warning("vllm-ascend-vit dropped %s=%s: it %s", op, outcome.name, outcome.failure)
    best = min(passed, key=lambda outcome: outcome.seconds * (_MARGIN_FOR_OURS if candidates[outcome.name].ours else 1))
    return Selection(candidates[best.name], tuple(outcomes))


def _try(
    candidate: Candidate,
    trial: Any,
    spec: TowerSpec | MropeSpec,
    device: torch.device,
    truth: list[list[Tensor]],
    timed: bool,
) -> Outcome:
    kind = device_for(device)
    try:
        results = [call() for call in trial(candidate, spec, _CHECKED_ROWS, trials.Inputs(device))]
        error = max(
            _row_error(got, wanted)
            for result, expected in zip(results, truth, strict=True)
            for got, wanted in zip(result, expected, strict=True)
        )
        if error > TOLERANCES[spec.dtype]:
            return Outcome(candidate.name, error, failure=f"is off by {error:.2g} (at most {TOLERANCES[spec.dtype]:g})")
        seconds = inf
        if timed:
            call = trial(candidate, spec, kind.timing_rows, trials.Inputs(device))[0]
            for _ in range(_TIMED_CALLS):
                kind.synchronize()
                start = perf_counter()
                call()
                kind.synchronize()
                seconds = min(seconds, perf_counter() - start)
        return Outcome(candidate.name, error, seconds)
    except Exception as error:  # a vendor's kernel can fail in any way, and the next candidate must still be tried
        return Outcome(candidate.name, failure=f"raised {type(error).__name__}: {' '.join(str(error).split())[:300]}")


def row_errors(got: Tensor, wanted: Tensor) -> Tensor:
    """Relative to each row's norm, and infinite where a row is not a number."""
    errors = (got.cpu().float() - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp_min(1e-12)
    return errors.nan_to_num(nan=inf, posinf=inf)


def _row_error(got: Tensor, wanted: Tensor) -> float:
    if got.shape != wanted.shape:
        raise ValueError(f"the result has shape {list(got.shape)}, not {list(wanted.shape)}")
    errors = row_errors(got, wanted)
    return errors.max().item() if errors.numel() else 0.0


def _worst_over_ranks(mine: list[Outcome], group: ProcessGroup | None) -> Sequence[Outcome]:
    if group is None:
        return mine
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, {outcome.name: outcome for outcome in mine}, group=group)
    merged = []
    for name in dict.fromkeys(name for outcomes in everyone for name in outcomes):
        each = [outcomes.get(name, Outcome(name, failure="is not offered")) for outcomes in everyone]
        failure = next((f"{one.failure} on rank {rank}" for rank, one in enumerate(each) if one.failure), None)
        merged.append(Outcome(name, max(one.error for one in each), max(one.seconds for one in each), failure))
    return merged
