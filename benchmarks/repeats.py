"""The tower's time on slides and on a moving video, and what the search for repeats costs where there are none."""

from functools import partial
from time import perf_counter

import numpy as np
import torch
import typer

from vllm_ascend_vit import VisionTower
from vllm_ascend_vit.cli.options import duration, results
from vllm_ascend_vit.hosts.transformers.random_tower import random_tower
from vllm_ascend_vit.media.compact import Normalisation, PatchBatch, Patches
from vllm_ascend_vit.media.cutting import Cut, cut_all
from vllm_ascend_vit.models import BUILT_IN_SHAPES
from vllm_ascend_vit.tools.measuring.harness import take_turns

FRAMES, HEIGHT, WIDTH = 16, 22, 40


def seconds(function: partial[object]) -> float:
    start = perf_counter()
    function()
    return perf_counter() - start


def main(rounds: int = 5, depth: int = 2) -> None:
    shape = BUILT_IN_SHAPES["qwen3-vl-2b"][0].cut_to(depth)
    tower = VisionTower(random_tower(shape, torch.bfloat16, torch.device("cpu")))
    moving = np.random.default_rng(0).integers(256, size=(2 * FRAMES, 360, 640, 3), dtype=np.uint8)
    nearly_still = moving[:1].repeat(2 * FRAMES, axis=0)
    nearly_still[:, 100, 100, 0] = 8 * np.arange(2 * FRAMES)
    videos = {"moving": moving, "nearly still": nearly_still, "slides": moving[:2].repeat(FRAMES, axis=0)}
    normalisation = Normalisation((127.5,) * 3, (127.5,) * 3)

    calls = {}
    for name, pictures in videos.items():
        cuts = [Cut(list(pictures), HEIGHT, WIDTH, shape.patch_size, shape.merge_size, 2, normalisation)]
        (item,) = cut_all(cuts)
        calls[name, "cutting"] = partial(cut_all, cuts)
        calls[name, "of which repeats"] = partial(Patches.without_repeats, item.pixels[item.order], 2)
        calls[name, "tower"] = partial(tower.adapter, PatchBatch([item]), [(FRAMES, HEIGHT, WIDTH)])
    timed = {key: partial(seconds, call) for key, call in calls.items()}
    take_turns(timed, 1)
    for key, timing in take_turns(timed, rounds).items():
        results.print(f"{', '.join(key)}: {duration(timing.median)} (spread {timing.spread:.0%})")


if __name__ == "__main__":
    typer.run(main)
