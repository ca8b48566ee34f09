"""Run `doctor`'s probes on real ranks. A rank that fails, dies or hangs costs one finding, not the report."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from threading import Event, Timer
from typing import Any

import torch

from vllm_ascend_vit.devices import DEVICES
from vllm_ascend_vit.devices.base import MropeSpec
from vllm_ascend_vit.planning.shape import TowerShape
from vllm_ascend_vit.settings import PREFIX
from vllm_ascend_vit.tools.checking import probes
from vllm_ascend_vit.tools.checking.findings import REPORT_IT, Finding, failure
from vllm_ascend_vit.tools.ranks import Rank, RankPool
from vllm_ascend_vit.tower.kernels import tower_ops, tower_spec

_NO_RANKS = "Check that the driver sees a free device for each rank, or change --ranks or --device."
_NO_HOST = "Reinstall the version of transformers that your vLLM asks for."
_NO_LINK = f"Don't serve on these ranks. If the vendor's own test of the links passes, the fault is ours. {REPORT_IT}"


class Ranks:
    """A pool that is started again after each failure."""

    def __init__(self, count: int, device: str | None, timeout: float, default_settings: bool) -> None:
        self.count, self._device, self._timeout, self._default_settings = count, device, timeout, default_settings
        self._pool: RankPool | None = None

    def probe(self, probe: Callable[..., Finding], name: str, *arguments: Any, advice: str) -> Finding:
        late = Event()
        watchdog = Timer(self._timeout, self._give_up, [late])
        try:
            fresh = self._pool is None
            self._pool = self._pool or RankPool(self.count, self._device)
            watchdog.start()
            if fresh and self._default_settings:
                self._pool.run(_forget_settings)
            return self._pool.run(probe, name, *arguments)[0]
        except Exception as error:  # a driver can raise anything
            self._pool = None
            return failure(name, f"no answer in {self._timeout:g} s" if late.is_set() else error, advice)
        finally:
            watchdog.cancel()

    def _give_up(self, late: Event) -> None:
        late.set()
        for process in self._pool.processes if self._pool else ():
            process.kill()

    def close(self) -> None:
        if self._pool:
            self._pool.__exit__(None)


def _forget_settings(rank: Rank) -> None:
    for name in [name for name in os.environ if name.startswith(PREFIX)]:
        del os.environ[name]


def examine(ranks: Ranks, shape: TowerShape, dtype: torch.dtype) -> Iterator[tuple[str, Finding]]:
    """Each finding, with its section of the report."""
    with closing(ranks):
        started = ranks.probe(probes.device, "ranks", advice=_NO_RANKS)
        yield "device", started
        for kind in DEVICES.values():
            if advice := kind.why_unseen():
                yield "device", Finding(kind.type, "its software is installed, but sees no device", "warning", advice)
        if started.status == "failed":
            return
        yield "installation", ranks.probe(probes.host, "model code", advice=_NO_HOST)

        specs: dict[str, object] = dict.fromkeys(tower_ops(shape), tower_spec(shape, dtype, ranks.count))
        specs["mrope"] = MropeSpec(dtype, dtype, 32, 8, 128, 128, (24, 20, 20), True, True, True)  # Qwen3-VL-8B's
        for op, spec in specs.items():
            advice = f"Pin another candidate, as in {PREFIX}KERNELS={op}=reference. {REPORT_IT}"
            yield "kernels", ranks.probe(probes.kernels, op, spec, advice=advice)

        count = ranks.count
        exchanges = {
            "all-to-all, even": ([512] * count, 2 * count),
            "all-to-all, uneven": ([3 + 4 * index for index in range(count)], 2 * count + 1),
            "all-to-all, idle ranks": ([5] + [0] * (count - 1), max(count - 1, 1)),
        }
        for name, (lengths, heads) in exchanges.items():
            yield "collectives", ranks.probe(probes.exchange, name, dtype, lengths, heads, advice=_NO_LINK)
        yield "collectives", ranks.probe(probes.gather, "all-gather", dtype, advice=_NO_LINK)
