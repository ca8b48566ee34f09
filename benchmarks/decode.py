"""Decoding through `vllm serve -tp 2`: Qwen3-VL-2B's layers, but few of them and a small vocabulary to hide nothing."""

import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from benchmarks.first_token import write_model
from benchmarks.served import compare, seconds_for, seeds
from vllm_ascend_vit.cli.options import results
from vllm_ascend_vit.tools.chat import MODEL_NAME
from vllm_ascend_vit.tools.server import STOCK, Server, serve

TOKENS = 64
SIDES = {"by default": {}, "with our mrope pinned": {"VLLM_ASCEND_VIT_KERNELS": "mrope=cpp"}}


def decode(server: Server, requests: int) -> float:
    prompts = [f"{next(seeds)} is" for _ in range(requests)]
    body = {"model": MODEL_NAME, "prompt": prompts, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    return seconds_for(server, body, "/v1/completions")


def main(rounds: int = 9, layers: int = 4, compiled: bool = False) -> None:
    arguments = ["--load-format", "dummy", "--dtype", "bfloat16", "--skip-mm-profiling"]
    work = {f"{count} x {TOKENS} tokens": partial(decode, requests=count) for count in (1, 8)}
    with TemporaryDirectory() as folder, ExitStack() as stack:
        write_model(Path(folder), num_hidden_layers=layers, vocab_size=1024)
        start = partial(serve, folder, tp=2, compiled=compiled, args=arguments, timeout=1200)
        stock = stack.enter_context(start(env=STOCK))
        for name, env in SIDES.items() if compiled else [("by default", {})]:
            with start(env=env) as ours:
                for request in work.values():
                    request(stock), request(ours)
                choice = re.findall(r"\w+ mrope \(.*", ours.log)[-1]
                results.print(f"\nOurs {name}: {choice}", compare(stock, ours, work, rounds))


if __name__ == "__main__":
    typer.run(main)
