"""The audio encoder on one core and on two ranks, beside vLLM and transformers."""

from typing import Any

import torch
import typer

from vllm_ascend_vit.cli import options
from vllm_ascend_vit.cli.bench import as_table
from vllm_ascend_vit.cli.options import results
from vllm_ascend_vit.tools.measuring.contenders import Contender, Encode, accelerated, installed
from vllm_ascend_vit.tools.measuring.harness import race
from vllm_ascend_vit.tools.ranks import Rank


def one_core(rank: Rank, encoder: Any) -> Encode:
    torch.set_num_threads(1)
    return accelerated(rank, encoder)


def main(
    model: options.ShapeOption = "qwen3-asr-0.6b",
    audio: options.AudioOption = None,
    depth: int | None = None,
    rounds: int = 3,
) -> None:
    """Each --audio is a batch of its own."""
    shape = options.shape_of(model, audio=True)
    shape = shape.cut_to(depth or shape.depth)
    two_ranks, *peers = installed(shape, 2)
    ours = [two_ranks, Contender("ours, one core", 1, one_core), Contender("ours, both cores", 1, accelerated)]
    with race([*ours, *peers], shape, torch.bfloat16, "cpu") as ready:
        for length in audio or ["300"]:
            found = ready.run(options.batch_of(model, None, None, [length])[1], rounds)
            results.print(f"\n{model}, {shape.depth} blocks, {length} seconds", as_table(found))
            if not all(result.agrees for result in found):
                raise SystemExit("the outputs do not agree")


if __name__ == "__main__":
    typer.run(main)
