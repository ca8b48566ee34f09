"""The planner on real ranks, one core each: speed-up, growth with the batch, and the cost model's error."""

import random
import timeit
from functools import partial
from typing import Any

import torch
import typer
from rich.table import Table

from vllm_ascend_vit import VisionTower
from vllm_ascend_vit.cli.options import duration, number_columns, results
from vllm_ascend_vit.models import BUILT_IN_SHAPES
from vllm_ascend_vit.planning.cost import CostModel
from vllm_ascend_vit.planning.estimates import plan_estimate
from vllm_ascend_vit.planning.planner import plan_batch
from vllm_ascend_vit.planning.profile import BUILT_IN_PROFILES
from vllm_ascend_vit.planning.shape import TowerShape
from vllm_ascend_vit.settings import Settings
from vllm_ascend_vit.tools.measuring.calibrate import calibrate
from vllm_ascend_vit.tools.measuring.contenders import Contender, Encode, accelerated
from vllm_ascend_vit.tools.measuring.harness import race
from vllm_ascend_vit.tools.ranks import Rank, RankPool

LARGE, DTYPE = BUILT_IN_SHAPES["qwen3-vl-8b"][0], torch.bfloat16
BATCHES = {
    "one 1024x768 image": [(1, 48, 64)],
    "a video of five 512x384 frames": [(5, 24, 32)],
    "1024x768 and three 256x256": [(1, 48, 64), *[(1, 16, 16)] * 3],
    "sixteen 256x256 images": [(1, 16, 16)] * 16,
}


def one_core(rank: Rank, visual: Any, **settings: Any) -> Encode:
    torch.set_num_threads(1)
    tower = VisionTower(visual, rank.group)
    tower.adapter.runner.settings = Settings(**settings)
    return tower


def speed_up(shape: TowerShape, rounds: int) -> None:
    with RankPool(2, "cpu") as pool:
        profile = pool.run(calibrate, shape, DTYPE)[0]
    results.print(profile)
    contenders = [
        Contender("1 rank", 1, one_core),
        Contender("2 ranks", 2, one_core),
        Contender("all whole", 2, partial(one_core, plan="whole")),
        Contender("all shared", 2, partial(one_core, plan="shared")),
        Contender("accelerate", 2, accelerated),
    ]
    table = Table("", *number_columns(*(one.name for one in contenders), "speed-up", "predicted"), box=None)
    with race(contenders, shape, DTYPE, "cpu") as ready:
        for name, grids in BATCHES.items():
            medians = [result.timing.median for result in ready.run(grids, rounds)]
            cost = CostModel(shape, profile, 2, DTYPE.itemsize)
            predicted = plan_estimate(plan_batch(grids, cost, Settings().patch_budget), cost).seconds
            table.add_row(name, *map(duration, medians), f"{medians[0] / medians[1]:.2f}x", duration(predicted))
    results.print(table)


def growth(shape: TowerShape, rounds: int) -> None:
    """Both videos take several passes: below the budget, memory does grow with the batch."""
    with race([Contender("2 ranks", 2, one_core)], shape, DTYPE, "cpu") as ready:
        for frames in (40, 400):
            (result,) = ready.run([(frames, 24, 32)], rounds)
            beyond = result.peak_bytes - frames * 24 * 32 // shape.merge_unit * shape.embedding_size * DTYPE.itemsize
            results.print(f"{frames} frames: {duration(result.timing.median)}, {beyond / 1e6:.0f} MB beyond the result")


def planning_time() -> None:
    rng, cost = random.Random(0), CostModel(LARGE, BUILT_IN_PROFILES["910b"], 16, 2)
    batches = {
        "one video": [(1000, 22, 40)],
        "images of all sizes": [(1, 2 * rng.randint(4, 34), 2 * rng.randint(4, 60)) for _ in range(1000)],
        "large images": [(1, 2 * rng.randint(30, 60), 2 * rng.randint(30, 60)) for _ in range(1000)],
    }
    for name, grids in batches.items():
        seconds = sorted(timeit.repeat(partial(plan_batch, grids, cost, Settings().patch_budget), number=1, repeat=21))[
            10
        ]
        results.print(f"Planning 1,000 frames on 16 ranks, {name}: {duration(seconds)}")


def main(depth: int = 9, rounds: int = 3) -> None:
    planning_time()
    speed_up(LARGE.cut_to(depth), rounds)
    growth(LARGE.cut_to(1), rounds=2)


if __name__ == "__main__":
    typer.run(main)
