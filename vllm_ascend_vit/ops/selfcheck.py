"""A kernel is used only after it has matched the reference on the user's device, on every rank."""

import logging
from dataclasses import dataclass
from math import inf
from secrets import randbelow
from time import perf_counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.devices.base import Candidate, Device, MropeSpec, TowerSpec
from vllm_ascend_vit.ops import reference, trials
from vllm_ascend_vit.settings import PREFIX, OpName, settings
from vllm_ascend_vit.validation import describe_error

logger = logging.getLogger(__name__)

# The relative error allowed in any one row: a few roundings of the dtype.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
REFERENCE = "reference"
DECODE_ROWS = 8
_TIMED_CALLS = 5
_MARGIN_FOR_OURS = 1.2
_TIMING_NOISE = 1.05


class Outcome(NamedTuple):
    """How one candidate did: the worst over all ranks."""

    name: str
    error: float = inf
    seconds: float = inf
    failure: str | None = None
    decode_seconds: float = inf
    """mrope only."""


@dataclass(frozen=True)
class Selection:
    chosen: Candidate
    outcomes: tuple[Outcome, ...]


class _Report(NamedTuple):
    """What one rank tells the others."""

    outcomes: dict[str, Outcome]
    fatal: str | None = None
    """Why it could not finish."""


def dtype_obstacle(dtype: torch.dtype) -> str | None:
    return None if dtype in TOLERANCES else f"dtype {dtype} is not supported; use float32, bfloat16 or float16"


def require_supported_dtype(dtype: torch.dtype) -> None:
    if obstacle := dtype_obstacle(dtype):
        raise ValueError(obstacle)


def pinned(op: OpName) -> str | None:
    """The candidate that the user asked for. `mrope=stock` is none: it tells a server not to call our op."""
    pin = settings().kernels.get(op)
    return None if (op, pin) == ("mrope", "stock") else pin


def select(op: OpName, spec: TowerSpec | MropeSpec, device: torch.device, group: ProcessGroup | None) -> Selection:
    """Try the device's candidates for an op. All ranks of `group` must call this together, and get the same choice.

    They also raise together: ValueError for a pin that cannot be honoured, and RuntimeError for anything else.
    """
    pin = pinned(op)
    candidates = {REFERENCE: Candidate(REFERENCE, getattr(reference, op))}
    try:
        require_supported_dtype(spec.dtype)
        kind = device_for(device)
        candidates |= {candidate.name: candidate for candidate in kind.candidates(op, spec)}
        tried = [one for one in candidates.values() if pin in (None, one.name)]
        # A pin that matches nothing may be among those that could not be listed.
        mine = _try_all(tried or [one for one in candidates.values() if one.missing], op, spec, device)
    except Exception as error:  # the other ranks are waiting for this one's report
        mine = _Report({}, f"it {describe_error(error)}")
    reports = _gather(mine, group)
    for rank, report in enumerate(reports):
        if report.fatal:
            raise RuntimeError(f"the self-check of {op} stopped on rank {rank}: {report.fatal}")
    outcomes = _worst_over_ranks(reports)

    passed = [outcome for outcome in outcomes if not outcome.failure]
    if not passed:
        causes = "; ".join(f"{outcome.name} {outcome.failure}" for outcome in outcomes)
        if pin:
            causes = causes or f"the candidates here are {', '.join(candidates)}"
            raise ValueError(f"{PREFIX}KERNELS pins {op}={pin}, but {causes}")
        raise RuntimeError(f"no kernel for {op} works on {device.type}: {causes}")
    if group is None or dist.get_rank(group) == 0:
        for outcome in outcomes:
            if outcome.failure:
                logger.warning("vllm-ascend-vit dropped %s=%s: it %s", op, outcome.name, outcome.failure)
    if op == "attention" and kind.needs_fused_attention:
        # The reference makes launches for every frame, so a win on two frames says nothing about a video.
        passed = [outcome for outcome in passed if outcome.name != REFERENCE] or passed
    return Selection(candidates[_fastest(passed, candidates).name], tuple(outcomes))


def _fastest(passed: list[Outcome], candidates: dict[str, Candidate]) -> Outcome:
    """A request has one prefill and many decode steps, so only those that decode as fast as any are in the race."""
    limit = _TIMING_NOISE * min(outcome.decode_seconds for outcome in passed)
    return min(
        (outcome for outcome in passed if outcome.decode_seconds <= limit),
        key=lambda outcome: outcome.seconds * (_MARGIN_FOR_OURS if candidates[outcome.name].ours else 1),
    )


@torch.inference_mode()
def _try_all(candidates: list[Candidate], op: OpName, spec: TowerSpec | MropeSpec, device: torch.device) -> _Report:
    plain, wide = Candidate(REFERENCE, getattr(reference, op)), trials.Inputs(torch.device("cpu"), widen=True)
    truth = [call() for call in trials.checked_calls(op, plain, spec, device_for(device).timing_rows, wide)]
    outcomes = {}
    for candidate in candidates:
        try:
            outcome = _try(candidate, op, spec, device, truth, timed=len(candidates) > 1)
        except Exception as error:  # a vendor's kernel can fail in any way, and the next candidate must still be tried
            outcome = Outcome(candidate.name, failure=describe_error(error))
        if outcome.failure and not _still_computes(device):
            advice = f"Start again with another candidate, as in {PREFIX}KERNELS={op}=NAME"
            return _Report({}, f"{candidate.name} {outcome.failure}, and the device now computes nothing. {advice}")
        outcomes[candidate.name] = outcome
    return _Report(outcomes)


def _try(
    candidate: Candidate,
    op: OpName,
    spec: TowerSpec | MropeSpec,
    device: torch.device,
    truth: list[list[Tensor]],
    timed: bool,
) -> Outcome:
    kind = device_for(device)
    calls = trials.checked_calls(op, candidate, spec, kind.timing_rows, trials.Inputs(device))
    error = max(
        _row_error(got, wanted)
        for call, expected in zip(calls, truth, strict=True)
        for got, wanted in zip(call(), expected, strict=True)
    )
    if error > TOLERANCES[spec.dtype]:
        return Outcome(candidate.name, error, failure=f"is off by {error:.2g} (at most {TOLERANCES[spec.dtype]:g})")
    if not timed:
        return Outcome(candidate.name, error)

    def seconds(rows: int) -> float:
        return _seconds(trials.usual_call(op, candidate, spec, rows, trials.Inputs(device)), kind)

    return Outcome(
        candidate.name, error, seconds(kind.timing_rows), None, seconds(DECODE_ROWS) if op == "mrope" else inf
    )


def _still_computes(device: torch.device) -> bool:
    """After a kernel fails, torch_npu raises once and then skips every op. So ask for a value that no memory holds."""
    number = randbelow(1 << 20)
    try:
        return torch.full((1,), number, dtype=torch.float32, device=device).add(1).item() == number + 1
    except RuntimeError:
        return False


def _seconds(call: trials.Call, kind: Device) -> float:
    best = inf
    for _ in range(_TIMED_CALLS):
        kind.synchronize()
        start = perf_counter()
        call()
        kind.synchronize()
        best = min(best, perf_counter() - start)
    return best


def row_errors(got: Tensor, wanted: Tensor) -> Tensor:
    """Relative to each row's norm, and infinite where a row is not a number."""
    errors = (got.cpu().float() - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp_min(1e-12)
    return errors.nan_to_num(nan=inf, posinf=inf)


def _row_error(got: Tensor, wanted: Tensor) -> float:
    if got.shape != wanted.shape:
        raise ValueError(f"the result has shape {list(got.shape)}, not {list(wanted.shape)}")
    errors = row_errors(got, wanted)
    return errors.max().item() if errors.numel() else 0.0


def _gather(mine: _Report, group: ProcessGroup | None) -> list[_Report]:
    if group is None:
        return [mine]
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, mine, group=group)
    return everyone


def _first_over_ranks(failures: list[str | None]) -> str | None:
    if len(failures) == 1:
        return failures[0]
    return next((f"{failure} on rank {rank}" for rank, failure in enumerate(failures) if failure), None)


def _worst_over_ranks(reports: list[_Report]) -> list[Outcome]:
    merged = []
    for name in dict.fromkeys(name for report in reports for name in report.outcomes):
        each = [report.outcomes.get(name, Outcome(name, failure="is not offered")) for report in reports]
        _, errors, seconds, failures, decode_seconds = zip(*each, strict=True)
        merged.append(Outcome(name, max(errors), max(seconds), _first_over_ranks(list(failures)), max(decode_seconds)))
    return merged
