"""The logits processor for model runner V1, in vLLM 0.23."""

from typing import NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.sample.logits_processor import BatchUpdate, LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from vllm_ascend_vit.hosts.vllm.sampling.draw import Draw, SeededProcessor, force_draws, upload


class _Request(NamedTuple):
    draw: Draw
    prompt_length: int
    output: list[int]
    """The runner's own list. Under async scheduling it holds placeholders, so only its length can be trusted."""


class PortableSampling(SeededProcessor, LogitsProcessor):
    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool) -> None:
        self._requests: dict[int, _Request] = {}

    def is_argmax_invariant(self) -> bool:
        # Greedy rows are left alone. This also places us after the penalties, temperature and min-p.
        return True

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        process_dict_updates(self._requests, batch_update, _request)

    def apply(self, logits: Tensor) -> Tensor:
        if self._requests:
            positions = [0] * len(logits)
            for row, request in self._requests.items():
                positions[row] = request.prompt_length + len(request.output)
            draws = {row: request.draw for row, request in self._requests.items()}
            force_draws(logits, draws, upload(positions, torch.int64, logits.device))
        return logits


def _request(params: SamplingParams, prompt: list[int], output: list[int]) -> _Request | None:
    draw = Draw.of(params)
    return _Request(draw._replace(temperature=1.0, min_p=0.0), len(prompt), output) if draw else None
