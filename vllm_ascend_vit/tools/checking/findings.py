"""The parts of `doctor`'s report. Nothing here imports torch, which may be what is broken."""

from dataclasses import dataclass, field
from typing import Literal

from vllm_ascend_vit.tools.checking.privacy import anonymous

Status = Literal["ok", "warning", "failed"]

REPORT_IT = "Please report it, with the output of `vllm-ascend-vit doctor --json`."


@dataclass(frozen=True)
class Trial:
    """How one candidate did. A lone candidate is not timed, and one that raised has no error."""

    name: str
    chosen: bool
    error: float | None
    seconds: float | None
    failure: str | None


@dataclass(frozen=True)
class Finding:
    name: str
    detail: str
    status: Status = "ok"
    advice: str | None = None
    candidates: list[Trial] = field(default_factory=list)


def failure(name: str, cause: object, advice: str) -> Finding:
    return Finding(name, anonymous(" ".join(str(cause).split()) or repr(cause)), "failed", advice)
