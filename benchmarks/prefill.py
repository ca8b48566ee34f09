"""Prefill through `vllm serve -tp 2` with sequence parallelism off and on: Qwen3's layer widths, random weights."""

from collections import Counter
from contextlib import ExitStack
from enum import Enum
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import typer
from rich.table import Table
from scipy.stats import bootstrap
from transformers import Qwen3Config

from benchmarks.served import seconds_for
from tests.support.checkpoints import make_processor
from tests.support.environments import ROOT
from vllm_ascend_vit.cli.options import duration, number_columns, results
from vllm_ascend_vit.tools.chat import MODEL_NAME
from vllm_ascend_vit.tools.measuring.harness import Timing, take_turns
from vllm_ascend_vit.tools.server import Server, serve

RANKS = 2
TOKEN_COUNTS = [256, 512, 1024, 2048, 4096, 8192]
# Counts up to this get all the rounds. Longer ones are slower and steadier, and get fewer.
FULL_ROUNDS_UP_TO = 2048
FEWEST_ROUNDS = 9
PROFILE_ROWS = 16
PROFILE_ROUNDS = 7


class Model(str, Enum):
    small = "qwen3-0.6b"
    medium = "qwen3-1.7b"  # also the language model of Qwen3-VL-2B


WIDTHS = {
    Model.small: {"hidden_size": 1024, "intermediate_size": 3072},
    Model.medium: {"hidden_size": 2048, "intermediate_size": 6144},
}


def write_model(folder: Path, model: Model, layers: int) -> None:
    """No weights: vLLM's dummy loader draws them. The vocabulary is small, as its cost would not shrink with depth."""
    tokenizer = make_processor().tokenizer
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    config = Qwen3Config(**WIDTHS[model], **heads, num_hidden_layers=layers, vocab_size=len(tokenizer))
    config.architectures = ["Qwen3ForCausalLM"]
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def prefill(server: Server, tokens: int) -> float:
    prompt = [index % 200 for index in range(tokens)]
    request = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": 1, "temperature": 0}
    return seconds_for(server, request, "/v1/completions")


def change(off: Timing, on: Timing) -> tuple[str, str]:
    """The median over the rounds and its 95% interval. Turns are paired, since the machine's speed drifts."""
    changes = np.divide(on.samples, off.samples) - 1
    low, high = bootstrap([changes], np.median, method="percentile", rng=0).confidence_interval
    return f"{np.median(changes):+.1%}", f"{low:+.1%} to {high:+.1%}"


def latencies(servers: dict[str, Server], token_counts: list[int], rounds: int) -> Table:
    table = Table(*number_columns("tokens", "rounds", "off", "on", "change", "95% interval"), box=None)
    for tokens in token_counts:
        requests = {side: partial(prefill, server, tokens) for side, server in servers.items()}
        take_turns(requests, rounds=1)  # oneDNN prepares each new shape
        turns = min(rounds, max(FEWEST_ROUNDS, int(rounds * (FULL_ROUNDS_UP_TO / tokens) ** 2)))
        off, on = take_turns(requests, turns).values()
        table.add_row(f"{tokens:,}", str(turns), duration(off.median), duration(on.median), *change(off, on))
    return table


def profile_of(server: Server, tokens: int) -> Counter[str]:
    """Seconds in each operator itself, as a mean over the ranks."""
    server.post("/collective_rpc", method="start_timing_ops")
    prefill(server, tokens)
    ranks = server.post("/collective_rpc", method="stop_timing_ops")["results"]
    return sum((Counter({name: seconds / RANKS for name, seconds in rank.items()}) for rank in ranks), Counter())


def profiles(servers: dict[str, Server], tokens: int) -> Table:
    rounds = [[profile_of(server, tokens) for server in servers.values()] for _ in range(PROFILE_ROUNDS)]
    off, on = (
        Counter({name: median(turn[name] for turn in turns) for name in turns[-1]})
        for turns in zip(*rounds, strict=True)
    )
    table = Table(f"operator, {tokens:,} tokens", *number_columns("off", "on"), box=None)
    for name, _ in (off | on).most_common(PROFILE_ROWS):
        table.add_row(name, duration(off[name]), duration(on[name]))
    table.add_row("all operators", duration(off.total()), duration(on.total()))
    return table


def main(
    model: Model = Model.small,
    layers: int = 3,
    tokens: Annotated[list[int], typer.Option(help="May be repeated.")] = TOKEN_COUNTS,
    rounds: int = 41,
    compiled: bool = False,
    profile: Annotated[int | None, typer.Option(help="Also time each operator, at this many tokens.")] = None,
) -> None:
    counts = [*tokens, *([profile] if profile else [])]
    longest = max(counts) + 1
    arguments = ["--load-format", "dummy", "--dtype", "bfloat16", "--no-enable-prefix-caching"]
    arguments += ["--max-model-len", longest, "--max-num-batched-tokens", longest]
    arguments += ["--worker-extension-cls", "benchmarks.op_timer.OpTimer"]
    off = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(ROOT)}
    on = off | {"VLLM_ASCEND_VIT_SP_MIN_TOKENS": str(min(counts))}
    with TemporaryDirectory() as folder, ExitStack() as stack:
        write_model(Path(folder), model, layers)
        start = partial(serve, folder, tp=RANKS, compiled=compiled, args=arguments, timeout=1200)
        servers = {"off": stack.enter_context(start(env=off)), "on": stack.enter_context(start(env=on))}
        if "our prefill" not in servers["on"].log:
            raise RuntimeError(f"sequence parallelism did not turn on:\n{servers['on'].log}")
        results.print(f"{model.value}, {layers} layers, {RANKS} ranks, bfloat16, {'compiled' if compiled else 'eager'}")
        results.print(latencies(servers, tokens, rounds))
        if profile:
            results.print(profiles(servers, profile))


if __name__ == "__main__":
    typer.run(main)
