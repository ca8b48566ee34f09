"""The tower beside vLLM, transformers and OpenVINO on the same cores, and against the CPU's peak."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from matplotlib.figure import Figure

from benchmarks.openvino_tower import openvino_tower
from benchmarks.peak import peak_flops
from vllm_ascend_vit.cli import options
from vllm_ascend_vit.cli.bench import as_table
from vllm_ascend_vit.cli.options import results
from vllm_ascend_vit.tools.measuring.contenders import Contender, installed, vision_tower
from vllm_ascend_vit.tools.measuring.harness import Result, race

SIZES = ["512x384", "1024x768", "1920x1080"]


def main(
    model: options.ShapeOption = "qwen3-vl-8b",
    images: options.ImagesOption = None,
    videos: options.VideosOption = None,
    depth: int | None = None,
    rounds: int = 3,
    skip: Annotated[list[str] | None, typer.Option(help="A contender to leave out.")] = None,
    plot: Path | None = None,
) -> None:
    """Each --image and --video is a batch of its own."""
    shape = options.shape_of(model)
    shape = shape.cut_to(depth or shape.depth)
    batches = {size: options.grids_of([size], None, shape) for size in images or ([] if videos else SIZES)}
    batches |= {f"video {size}": options.grids_of(None, [size], shape) for size in videos or []}
    contenders = [Contender("ours", 1, vision_tower), *installed(shape, 2)]
    if shape.family == "qwen3_vl":
        contenders.append(Contender("OpenVINO", 1, openvino_tower))
    peak, found = peak_flops(), {}
    results.print(f"{model}, {shape.depth} blocks. Peak: {peak / 1e9:.0f} GFLOP/s")
    with race([one for one in contenders if one.name not in (skip or [])], shape, torch.bfloat16, "cpu") as ready:
        for name, grids in batches.items():
            found[name] = ready.run(grids, rounds)
            lengths = [height * width for frames, height, width in grids for _ in range(frames)]
            keys = [n * shape.full_blocks + len(shape.window_blocks) * shape.window_side**2 for n in lengths]
            flops = sum(
                n * (2 * shape.weights_per_patch + 4 * k * shape.width) for n, k in zip(lengths, keys, strict=True)
            )
            share = flops / found[name][0].timing.median / peak
            results.print(f"\n{name}: {sum(lengths):,} patches; ours at {share:.0%} of peak", as_table(found[name]))
    if plot:
        draw(found, plot)
    if not all(result.agrees for batch in found.values() for result in batch):
        raise SystemExit("the outputs do not agree")


def draw(found: dict[str, list[Result]], path: Path) -> None:
    figure = Figure(figsize=(3 * len(found) + 2, 3.2), layout="constrained")
    for axes, (name, batch) in zip(
        figure.subplots(1, len(found), sharey=True, squeeze=False)[0], found.items(), strict=True
    ):
        bars = axes.barh(
            [f"{result.name} ({result.ranks} rank{'s' * (result.ranks > 1)})" for result in batch],
            [result.timing.median for result in batch],
            color=["tab:blue" if result.name.startswith("ours") else "silver" for result in batch],
        )
        axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.set(title=name, xlabel="seconds", ylim=(len(batch) - 0.5, -0.5))
        axes.margins(x=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    typer.run(main)
