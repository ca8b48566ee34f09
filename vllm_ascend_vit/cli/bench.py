"""vllm-ascend-vit bench"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from rich.filesize import decimal
from rich.table import Table
from typer import Option

from vllm_ascend_vit.cli import options
from vllm_ascend_vit.cli.break_even import break_even as show_break_even
from vllm_ascend_vit.cli.options import Dtype, duration, number_columns, results
from vllm_ascend_vit.settings import settings

if TYPE_CHECKING:
    from vllm_ascend_vit.tools.measuring.harness import Result


def bench(
    model: options.ShapeOption = "qwen3-vl-8b",
    images: options.ImagesOption = None,
    videos: options.VideosOption = None,
    audio: options.AudioOption = None,
    ranks: options.RanksOption = 1,
    rounds: Annotated[
        int | None, Option(min=1, help="Timed turns for each contender.", show_default="3, or 15 with --break-even")
    ] = None,
    depth: Annotated[int | None, Option(min=1, help="Cut the tower to this many blocks, for a quicker run.")] = None,
    break_even: Annotated[
        bool, Option("--break-even", help="Instead, find from how many tokens sequence parallelism pays.")
    ] = False,
    device: options.DeviceOption = None,
    dtype: options.DtypeOption = Dtype.bfloat16,
    json: options.JsonOption = False,
) -> None:
    """Time our tower beside the installed peers, with random weights of the model's shape."""
    settings()
    if break_even:
        if images or videos or audio or depth:
            raise ValueError("--break-even times the language model, so it takes no batch and no --depth")
        return show_break_even(options.hidden_size_of(model), ranks, rounds or 15, device, dtype, json)
    shape, grids = options.batch_of(model, images, videos, audio)
    shape = shape.cut_to(min(depth or shape.depth, shape.depth))

    from vllm_ascend_vit.devices import find_device
    from vllm_ascend_vit.tools.measuring.contenders import installed
    from vllm_ascend_vit.tools.measuring.harness import race

    kind = find_device(device)
    with (
        options.progress.status("Building the towers") as status,
        race(installed(shape, ranks), shape, dtype.torch, kind.type) as ready,
    ):
        found = ready.run(grids, rounds or 3, lambda name: status.update(f"Running {name}"))

    patches = sum(map(shape.patches, grids))
    setting = {"device": kind.name(), "dtype": dtype.value, "depth": shape.depth, "patches": patches}
    if json:
        options.print_json(setting | {"results": [as_json(result) for result in found]})
    else:
        results.print("{device}, {dtype}, {depth} blocks, {patches:,} patches\n".format(**setting), as_table(found))
    if departed := [result.name for result in found if not result.agrees]:
        raise RuntimeError(f"the output of {' and '.join(departed)} does not agree with ours")


def as_json(result: "Result") -> dict[str, Any]:
    timing = result.timing
    return asdict(result) | {"timing": {"median": timing.median, "spread": timing.spread, "samples": timing.samples}}


def as_table(found: list["Result"]) -> Table:
    table = Table("", *number_columns("ranks", "median", "spread", "ratio", "memory", "differs"), box=None)
    for result in found:
        timing = result.timing
        table.add_row(
            result.name,
            str(result.ranks),
            duration(timing.median),
            f"{timing.spread:.0%}",
            f"{timing.median / found[0].timing.median:.2f}x",
            decimal(result.peak_bytes, precision=0 if result.peak_bytes < 1e9 else 1),
            f"{result.difference:.0e}",
        )
    return table
