"""Our mrope beside vLLM's, eager and compiled, on the heads of Qwen3-VL-30B-A3B."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import torch
import typer
from rich.table import Table
from torch import Tensor
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding

from vllm_ascend_vit import mrope, mrope_
from vllm_ascend_vit.cli.options import number_columns, results
from vllm_ascend_vit.tools.measuring.harness import take_turns

HEAD, SECTIONS, DTYPE = 128, [24, 20, 20], torch.bfloat16
SIZES = [32 * HEAD, 4 * HEAD, 4 * HEAD]


def seconds_a_call(call: Callable[[], object], repeats: int) -> float:
    start = perf_counter()
    for _ in range(repeats):
        call()
    return (perf_counter() - start) / repeats


def contenders(tokens: int, rotary: Any, norm: Any) -> dict[str, Callable[[], Any]]:
    qkv, positions = torch.randn(tokens, sum(SIZES), dtype=DTYPE), torch.randint(4096, (3, tokens))
    weight = norm and norm.weight

    def stock(query: Tensor, key: Tensor) -> Any:
        if norm:
            query, key = (norm.forward_native(x.unflatten(1, (-1, HEAD))).flatten(1) for x in (query, key))
        return rotary.forward_native(positions, query, key)

    def ours(function: Callable[..., Any], query: Tensor, key: Tensor) -> Any:
        table = rotary.cos_sin_cache
        return function(positions, query, key, table, HEAD, SECTIONS, True, q_norm_weight=weight, k_norm_weight=weight)

    torch.compiler.reset()
    functions = {
        "vLLM eager": stock,
        "vLLM compiled": torch.compile(stock, fullgraph=True, dynamic=False),
        "mrope": partial(ours, mrope),
        "mrope_": partial(ours, mrope_),
    }
    return {name: partial(function, *qkv.clone().split(SIZES, dim=1)[:2]) for name, function in functions.items()}


@torch.inference_mode()
def main(rounds: int = 9) -> None:
    with set_current_vllm_config(VllmConfig(compilation_config=CompilationConfig(custom_ops=["none"]))):
        rotary = MRotaryEmbedding(HEAD, HEAD, 4096, 5e6, True, DTYPE, SECTIONS, mrope_interleaved=True)
        head_norm = RMSNorm(HEAD, dtype=DTYPE)
    names = ["vLLM eager", "vLLM compiled", "mrope", "mrope_"]
    table = Table(
        *number_columns("tokens", "Q/K norm", *names, "eager / mrope", "compiled / mrope_"), title="us", box=None
    )
    for norm in (None, head_norm):
        for tokens in (1, 8, 32, 1024, 8192):
            calls = contenders(tokens, rotary, norm)
            wanted, *others = (call() for call in calls.values())
            for got in others:
                torch.testing.assert_close(tuple(got), tuple(wanted), atol=0.06, rtol=0.02)
            repeats = max(2, min(500, 16384 // tokens))
            timings = take_turns({name: partial(seconds_a_call, call, repeats) for name, call in calls.items()}, rounds)
            eager, compiled, returning, in_place = medians = [timings[name].median * 1e6 for name in names]
            ratios = f"{eager / returning:.1f}x", f"{compiled / in_place:.1f}x"
            table.add_row(str(tokens), "yes" if norm else "no", *(f"{each:,.1f}" for each in medians), *ratios)
    results.print(table)


if __name__ == "__main__":
    typer.run(main)
