"""`VisionTower` beside transformers in 16 bits, with every library held to AVX2, which has no instructions for them."""

import os
from importlib import import_module
from typing import Any

import typer

from vllm_ascend_vit.cli import options
from vllm_ascend_vit.cli.bench import as_table
from vllm_ascend_vit.cli.options import Dtype, results
from vllm_ascend_vit.tools.measuring.contenders import Contender, Encode, stock_transformers, vision_tower
from vllm_ascend_vit.tools.measuring.harness import race
from vllm_ascend_vit.tools.ranks import Rank

LIMITS = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
SIZES = ["512x384", "1024x768"]


def ours(rank: Rank, tower: Any) -> Encode:
    import torch  # here, since this function is pickled and torch's `ops` and `backends` can't be

    assert torch.backends.cpu.get_cpu_capability() == "AVX2"
    import_module("vllm_ascend_vit._C")
    torch.ops.vllm_ascend_vit_cpu.use_instruction_set("avx2")
    return vision_tower(rank, tower)


def main(
    model: options.ShapeOption = "qwen3-vl-8b",
    images: options.ImagesOption = None,
    depth: int | None = None,
    rounds: int = 3,
    dtype: options.DtypeOption = Dtype.bfloat16,
) -> None:
    """Each --image is a batch of its own."""
    os.environ.update(LIMITS)  # for the ranks, which start later
    shape = options.shape_of(model)
    shape = shape.cut_to(depth or shape.depth)
    contenders = [Contender("ours", 1, ours), Contender("transformers", 1, stock_transformers)]
    with race(contenders, shape, dtype.torch, "cpu") as ready:
        for size in images or SIZES:
            grids = options.grids_of([size], None, shape)
            found = ready.run(grids, rounds)
            results.print(
                f"\n{size}: {sum(map(shape.patches, grids)):,} patches, {shape.depth} blocks", as_table(found)
            )
            if not all(result.agrees for result in found):
                raise SystemExit("the outputs do not agree")


if __name__ == "__main__":
    typer.run(main)
