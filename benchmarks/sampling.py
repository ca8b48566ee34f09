"""One step of vLLM 0.36's CPU sampler on Qwen's vocabulary, with portable sampling off and on."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

import numpy as np
import torch
import typer
from rich.table import Table
from vllm import SamplingParams, _cpu_ops
from vllm.config import VllmConfig
from vllm.v1.worker.cpu.sampler import CPUSampler
from vllm.v1.worker.cpu.states import CPURequestState
from vllm_cpu_stand_in.sampling import gumbel_sample_cpu

from vllm_ascend_vit.cli.options import number_columns, results
from vllm_ascend_vit.hosts.vllm.sampling.v2 import PortableSampling
from vllm_ascend_vit.tools.measuring.harness import take_turns

VOCAB, DEVICE = 151_936, torch.device("cpu")
REQUESTS = {
    "greedy": SamplingParams(temperature=0),
    "unseeded": SamplingParams(temperature=0.7),
    "unseeded, top-k and top-p": SamplingParams(temperature=0.7, top_k=20, top_p=0.8),
    "seeded": SamplingParams(seed=1, temperature=0.7),
    "seeded, top-k and top-p": SamplingParams(seed=1, temperature=0.7, top_k=20, top_p=0.8),
}


def step(config: VllmConfig, params: SamplingParams, rows: int, portable: bool) -> Callable[[], float]:
    """A call that samples `rows` such requests and returns its seconds."""
    state = CPURequestState(rows, max_model_len=8, max_num_batched_tokens=rows, vocab_size=VOCAB, device=DEVICE)
    sampler = CPUSampler(config, rows, VOCAB, DEVICE, state)
    if portable:
        sampler.logits_processors.append(PortableSampling(config, state))
    for row in range(rows):
        sampler.add_request(row, params)
    slots, zeros = torch.arange(rows), torch.zeros(rows, dtype=torch.int64)
    sample = partial(sampler.sample, torch.randn(rows, VOCAB), slots, slots, slots.numpy(), *[zeros] * 3, np.ones(rows))

    def seconds() -> float:
        start = perf_counter()
        sample()
        return perf_counter() - start

    seconds()
    return seconds


@torch.inference_mode()
def main(rounds: int = 15, batch: int = 32) -> None:
    _cpu_ops.gumbel_sample_cpu = gumbel_sample_cpu  # the wheel has no C++ for CPUs
    config = VllmConfig()
    table = Table("requests", *number_columns("rows", "off", "on"), title="ms a step", box=None)
    for name, params in REQUESTS.items():
        for rows in (1, batch):
            timings = take_turns({on: step(config, params, rows, on) for on in (False, True)}, rounds)
            table.add_row(name, str(rows), *(f"{timing.median * 1e3:.2f}" for timing in timings.values()))
    results.print(table)


if __name__ == "__main__":
    typer.run(main)
