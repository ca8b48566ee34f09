"""What share of a call goes to comparing the ranks' pixels, and to `accelerate`'s look at the tower."""

from typing import Any

import torch
import typer
from rich.table import Table

from vllm_ascend_vit import VisionTower
from vllm_ascend_vit.cli import options
from vllm_ascend_vit.cli.options import duration, number_columns, results
from vllm_ascend_vit.hosts.transformers.blueprint import Blueprint
from vllm_ascend_vit.hosts.transformers.random_tower import random_tower
from vllm_ascend_vit.tools.measuring.clock import median_seconds
from vllm_ascend_vit.tools.ranks import Rank, RankPool
from vllm_ascend_vit.tower.agreement import checksum

SIZES = ["64x64", "512x384", "1024x768"]


def measure(rank: Rank, shape: Any, batches: list[Any], on_host: bool) -> list[tuple[float, float, float]]:
    visual = random_tower(shape, torch.bfloat16, rank.device)
    blueprint = Blueprint(type(visual), visual.config)
    assert blueprint.departure(visual) is None
    look = median_seconds(rank, lambda: blueprint.departure(visual), repeats=10)
    tower = VisionTower(visual, rank.group)

    def seconds(grids: Any) -> tuple[float, float, float]:
        pixels = torch.randn(shape.input_size(grids), generator=torch.Generator().manual_seed(0))
        pixels = pixels if on_host else pixels.to(rank.device)
        call = median_seconds(rank, lambda: tower(pixels, grids), rounds=3)
        return call, median_seconds(rank, lambda: checksum(pixels), repeats=10), look

    return [seconds(grids) for grids in batches]


def main(
    model: options.ShapeOption = "qwen3-vl-8b",
    images: options.ImagesOption = None,
    ranks: options.RanksOption = 2,
    device: options.DeviceOption = None,
    on_host: bool = False,
) -> None:
    """Each --image is a batch of its own. With --on-host, an accelerator's pixels stay in the host's memory."""
    shape, sizes = options.shape_of(model), images or SIZES
    with RankPool(ranks, device) as pool:
        found = pool.run(measure, shape, [options.grids_of([size], None, shape) for size in sizes], on_host)[0]
    table = Table("image", *number_columns("call", "checksum", "share", "look", "share"), box=None)
    for size, (call, *checks) in zip(sizes, found, strict=True):
        table.add_row(
            size, duration(call), *(x for one in checks for x in (f"{one * 1e3:.2f} ms", f"{one / call:.2%}"))
        )
    results.print(table)


if __name__ == "__main__":
    typer.run(main)
