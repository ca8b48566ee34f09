"""What the plugin adds to a server's start: on two CPU ranks, with a real tower's shape and random weights."""

from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
import typer

from benchmarks.first_token import write_model
from tests.soak.engine import loaded, randomise
from vllm_ascend_vit.cli.options import duration, results
from vllm_ascend_vit.hosts.vllm import takeover
from vllm_ascend_vit.models import BUILT_IN_SHAPES
from vllm_ascend_vit.tools.ranks import Rank, RankPool


def measure(rank: Rank, folder: str) -> tuple[dict[str, float], str]:
    seconds = {}

    def timed(owner: Any, name: str) -> Any:
        function = getattr(owner, name)

        def call(*arguments: Any) -> Any:
            torch.distributed.barrier()
            start = perf_counter()
            result = function(*arguments)
            seconds[name] = perf_counter() - start
            return result

        return patch.object(owner, name, call)

    with (
        timed(takeover, "compare_tower"),
        timed(takeover, "adopt_mrope"),
        timed(takeover.Takeover, "settle"),
        loaded(folder, dtype="bfloat16", load_format="dummy", before_settling=randomise) as engine,
    ):
        return seconds, engine.log


def main(model: str = "qwen3-vl-8b") -> None:
    with TemporaryDirectory() as folder, RankPool(2, "cpu") as pool:
        # The language model's MLPs and vocabulary take no part.
        write_model(
            Path(folder), model, hidden_size=BUILT_IN_SHAPES[model][0].out_size, intermediate_size=64, vocab_size=1024
        )
        seconds, log = pool.run(measure, folder)[0]
    results.print(log, *(f"{name}: {duration(value)}" for name, value in seconds.items()), sep="\n")


if __name__ == "__main__":
    typer.run(main)
