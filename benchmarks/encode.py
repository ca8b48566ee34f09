"""The encode command beside a transformers script that does the same job, from process start to the saved file."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import typer
from PIL import Image
from safetensors.torch import load_file

from tests.support.checkpoints import random_checkpoint
from tests.support.towers import relative_error
from vllm_ascend_vit.cli.options import duration, results
from vllm_ascend_vit.hosts.transformers.random_tower import tower_config
from vllm_ascend_vit.models import BUILT_IN_SHAPES
from vllm_ascend_vit.tools.measuring.harness import take_turns

SCRIPT = """
import sys, torch
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoImageProcessor, AutoModelForImageTextToText

model, out, *files = sys.argv[1:]
processor = AutoImageProcessor.from_pretrained(model)
visual = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.bfloat16).model.visual
embeddings = {}
with torch.no_grad():
    for file in files:
        inputs = processor(Image.open(file), return_tensors="pt")
        output = visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
        embeddings[file] = torch.cat([output.pooler_output, *output.deepstack_features], dim=1)
save_file(embeddings, out)
"""


def seconds_for(*arguments: object) -> float:
    start = perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return perf_counter() - start


def main(pictures: int = 8, depth: int = 8, rounds: int = 2) -> None:
    """800x600 JPEGs through the small tower. The checkpoint's language model is tiny, which favours the script."""
    with TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(0)
        vision = tower_config(BUILT_IN_SHAPES["qwen3-vl-2b"][0].cut_to(depth)).to_dict()
        model = random_checkpoint(folder / "model", vision=vision, max_pixels=1920 * 1088)
        files = [folder / f"{index}.jpg" for index in range(pictures)]
        for file in files:
            Image.fromarray(rng.integers(256, size=(30, 40, 3), dtype=np.uint8)).resize((800, 600)).save(file)
        outputs = folder / "ours.safetensors", folder / "theirs.safetensors"
        commands = {
            "encode": ["-m", "vllm_ascend_vit", "encode", *files, "--model", model, "--out", outputs[0]],
            "transformers": ["-c", SCRIPT, model, outputs[1], *files],
        }
        timings = take_turns({side: partial(seconds_for, *command) for side, command in commands.items()}, rounds)
        for side, timing in timings.items():
            results.print(f"{side}: {duration(timing.median)}, spread {timing.spread:.0%}")
        ours, theirs = map(load_file, outputs)
        results.print(
            f"The outputs differ by at most {max(relative_error(ours[key], theirs[key]) for key in theirs):.0e}"
        )


if __name__ == "__main__":
    typer.run(main)
