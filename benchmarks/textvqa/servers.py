"""The servers under test: started here and checked against their logs, or already running."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import httpx

from vllm_ascend_vit.settings import PREFIX
from vllm_ascend_vit.tools.chat import MODEL_NAME
from vllm_ascend_vit.tools.server import launch

Side = Literal["stock", "ours"]

_STATE = re.compile(r"vllm-ascend-vit (?:\S+ is (?:partly )?on|is off): .*")
_PLAN = re.compile(r"vllm-ascend-vit: rank (\d+) of (\d+) ran \d+ of \d+ patches \((\d+) shared, (\d+) whole\)")


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    evidence: list[str]  # of what ran; complete once the server's context has ended


def running(url: str) -> Endpoint:
    url = url.rstrip("/").removesuffix("/v1")
    try:
        reply = httpx.get(f"{url}/v1/models", timeout=30, trust_env=False).raise_for_status()
        model = reply.json()["data"][0]["id"]
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ConnectionError(f"no server answers at {url}: {error}") from None
    except (ValueError, LookupError, TypeError):
        raise ConnectionError(f"{url}/v1/models lists no model; is it a vLLM server?") from None
    return Endpoint(url, model, [f"already running at {url}, so its log was not checked"])


@dataclass(frozen=True)
class Launcher:
    model: str
    python: str
    arguments: list[str]
    share_frames: bool
    timeout: float

    @contextmanager
    def started(self, side: Side, log_file: Path) -> Iterator[Endpoint]:
        sharing = self.share_frames and side == "ours"
        env = os.environ | {PREFIX + "ENABLE": str(int(side == "ours")), "VLLM_LOGGING_LEVEL": "INFO"}
        if sharing:
            env |= {PREFIX + "PLAN": "shared", PREFIX + "LOG_PLANS": "1"}
        with launch(
            self.model, python=self.python, args=self.arguments, env=env, log_file=log_file, timeout=self.timeout
        ) as server:
            startup = server.log
            evidence = [state_of(side, startup)]
            yield Endpoint(server.url, MODEL_NAME, evidence)
            state_of(side, server.log)
            if sharing:  # vLLM's profiling batches are no evidence
                shared = shared_patches(server.log[len(startup) :])
                evidence.append(f"patches shared, by rank: {', '.join(map(str, shared))}; none ran whole")


def state_of(side: Side, log: str) -> str:
    """The plugin's line about itself, provided that it is what `side` claims."""
    lines = _STATE.findall(log)
    if not lines:
        raise RuntimeError(f"{side}: the server's log never mentions vllm-ascend-vit; is it installed for --python?")
    wanted = "is off: " if side == "stock" else "is on: our tower"
    if wrong := [line for line in lines if wanted not in line]:
        raise RuntimeError(f"{side}: the server is not what it should be; its log says: {wrong[0]}")
    if side == "stock" and _PLAN.search(log):
        raise RuntimeError("stock: the server's log shows that our tower ran")
    return lines[0]


def shared_patches(log: str) -> list[int]:
    """How many patches of shared frames each rank ran, provided that all took part and no frame ran whole."""
    shared: Counter[int] = Counter()
    ranks = whole = 0
    for rank, size, in_shared, in_whole in _PLAN.findall(log):
        shared[int(rank)] += int(in_shared)
        ranks, whole = int(size), whole + int(in_whole)
    counts = [shared[rank] for rank in range(ranks)]
    if ranks < 2 or whole or not all(counts):
        raise RuntimeError(
            f"ours: every frame was to be shared among two or more ranks, but the log shows {counts} shared patches "
            f"by rank and {whole} whole"
        )
    return counts
