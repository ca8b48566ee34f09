"""vllm-ascend-vit verify"""

from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.table import Column, Table
from typer import Argument, Option

from vllm_ascend_vit.cli import options
from vllm_ascend_vit.cli.options import Dtype, number_columns, results
from vllm_ascend_vit.settings import settings

if TYPE_CHECKING:
    from vllm_ascend_vit.tools.checking.comparison import Comparison


def verify(
    model: Annotated[str, Option("--model", help="A checkpoint folder or a hub name.")],
    files: Annotated[list[Path] | None, Argument(help="Images, videos or sound. By default, built-in ones.")] = None,
    ranks: options.RanksOption = 1,
    device: options.DeviceOption = None,
    dtype: options.DtypeOption = Dtype.bfloat16,
    json: options.JsonOption = False,
) -> None:
    """Compare our towers and mrope with transformers in float32, on your weights, files and device."""
    from vllm_ascend_vit.devices import find_device
    from vllm_ascend_vit.tools.checking import verification

    settings()
    kind = find_device(device)
    with options.progress.status("Loading the model") as status:
        found = verification.run(model, files or [], ranks, kind.type, dtype.torch, status.update)

    departures = [(one, one.departure) for one in found.comparisons if one.departure]
    if json:
        setting = {"device": kind.name(), "ranks": ranks, "dtype": dtype.value, "kernels": found.kernels}
        options.print_json({"ok": not departures} | setting | {"comparisons": [*map(as_json, found.comparisons)]})
    else:
        results.print(f"{kind.name()}, {ranks} rank(s), {dtype.value}. Errors against transformers in float32:\n")
        results.print(as_table(found.comparisons), "")
    if departures:
        one, layer = departures[0]
        raise RuntimeError(
            f"we first depart from transformers at {layer.name} ({one.subject}; {one.path}): the error is "
            f"{layer.error:.2g}, and the limit {layer.limit:.2g}. Run `vllm-ascend-vit doctor` with the same ranks."
        )
    if not json:
        results.print("Passed: no layer departs." + " One rank shares no frames: use --ranks." * (ranks == 1))


def as_json(comparison: "Comparison") -> dict[str, Any]:
    layers = []
    for layer in comparison.layers:
        numbers = {"error": layer.error, "stock_error": layer.stock_error, "limit": layer.limit}
        layers.append({"name": layer.name} | {key: x if isfinite(x) else None for key, x in numbers.items()})
    departure = comparison.departure and comparison.departure.name
    return {"subject": comparison.subject, "path": comparison.path, "departure": departure, "layers": layers}


def as_table(comparisons: list["Comparison"]) -> Table:
    """Each row shows the first layer that departs, or else the last."""
    table = Table(Column("input", overflow="fold"), "path", *number_columns("ours", "stock"), "verdict", box=None)
    for one in comparisons:
        layer = one.departure or one.layers[-1]
        verdict = f"departs at {layer.name}" if layer.departs else "ok"
        table.add_row(one.subject, one.path, f"{layer.error:.1e}", f"{layer.stock_error:.1e}", verdict)
    return table
