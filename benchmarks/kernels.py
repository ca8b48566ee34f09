"""Every candidate of every op on this machine's best device, at Qwen3-VL-8B's sizes, beside a plain copy."""

from collections.abc import Callable, Iterator
from time import perf_counter

import torch
import typer
from rich.table import Table
from torch.profiler import profile

from vllm_ascend_vit.cli.options import number_columns, results
from vllm_ascend_vit.devices import find_device
from vllm_ascend_vit.devices.base import Candidate, Device, MropeSpec, TowerSpec
from vllm_ascend_vit.ops import reference, trials
from vllm_ascend_vit.settings import OpName

DTYPE = torch.bfloat16
TOWER = TowerSpec(DTYPE, 16, 72)
MROPE = MropeSpec(DTYPE, DTYPE, 32, 8, 128, 128, (24, 20, 20), True, True, True)
WIDTH = TOWER.heads * TOWER.head_size
# The values that an op must read and write for each row.
TRAFFIC: dict[OpName, int] = {
    "rotary_pack": 6 * WIDTH,
    "add_layer_norm": 4 * WIDTH,
    "add_rms_norm": 4 * WIDTH,
    "mrope": 2 * (MROPE.query_heads + MROPE.key_heads) * MROPE.head_size,
}
CALLS = 30


def microseconds(call: Callable[[], object], kind: Device) -> tuple[float, float]:
    """A call's time in the device's kernels, and on the host's clock when many are queued."""
    call()
    with profile() as profiled:
        for _ in range(CALLS):
            call()
        kind.synchronize()
    start = perf_counter()
    for _ in range(CALLS):
        call()
    kind.synchronize()
    wall = (perf_counter() - start) * 1e6
    busy = sum(event.device_time for event in profiled.events() if event.device_type.name != "CPU")
    return (busy or wall) / CALLS, wall / CALLS


def rows_of_table(kind: Device, rows: int) -> Iterator[list[str]]:
    device = torch.device(kind.type)
    source = torch.randn(rows, 3 * WIDTH, device=device).to(DTYPE)
    busy, wall = microseconds(source.clone, kind)
    yield ["copy", "", f"{busy:,.1f}", f"{wall:,.1f}", f"{2 * source.nbytes / busy / 1e3:,.0f} GB/s"]
    for op in (*TRAFFIC, "attention"):
        spec = MROPE if op == "mrope" else TOWER
        for candidate in (Candidate("reference", getattr(reference, op)), *kind.candidates(op, spec)):
            busy, wall = microseconds(trials.usual_call(op, candidate, spec, rows, trials.Inputs(device)), kind)
            if op == "attention":
                rate = f"{4 * WIDTH * sum(size**2 for size in trials.frame_lengths(rows)) / busy / 1e6:,.1f} TFLOP/s"
            else:
                rate = f"{rows * TRAFFIC[op] * DTYPE.itemsize / busy / 1e3:,.0f} GB/s"
            yield [op, candidate.name, f"{busy:,.1f}", f"{wall:,.1f}", rate]


@torch.inference_mode()
def main(rows: list[int] = [256, 8160, 32640]) -> None:  # noqa: B006
    kind = find_device()
    for count in rows:
        table = Table("op", "", *number_columns("device, us", "queued, us", "rate"), box=None)
        for row in rows_of_table(kind, count):
            table.add_row(*row)
        results.print(f"\n{kind.name()}, {count:,} rows", table)


if __name__ == "__main__":
    typer.run(main)
