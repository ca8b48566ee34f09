"""Draw the next token of a step's seeded rows, and leave vLLM's sampler no other token to pick."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams, SamplingType
from vllm.utils.platform_utils import is_pin_memory_available

from vllm_ascend_vit.ops.gumbel import gumbel_noise

# Bounds the temporaries, which vLLM's memory profiling does not see: 27 rows of Qwen's vocabulary.
LOGITS_A_PASS = 2**22


class SeededProcessor:
    """Marks our processor, whichever runner it is for."""


class Draw(NamedTuple):
    """How one request's tokens are drawn. Each default turns its stage off."""

    seed: int
    temperature: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    @classmethod
    def of(cls, params: SamplingParams) -> "Draw | None":
        """None for a greedy or unseeded request."""
        if params.sampling_type != SamplingType.RANDOM_SEED:
            return None
        seed = (params.seed + 2**63) % 2**64 - 2**63  # the low 64 bits, as an int64
        return cls(seed, params.temperature, params.min_p, max(params.top_k, 0), params.top_p)


def upload(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Without waiting for the device."""
    on_host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=is_pin_memory_available())
    return on_host.to(device, non_blocking=True)


def force_draws(logits: Tensor, draws: Mapping[int, Draw], positions: Tensor) -> None:
    """In each row that `draws` names, keep only the drawn token. `positions` [rows] has that token's place."""
    vocab_size = logits.shape[1]
    seeded, step = list(draws), max(1, LOGITS_A_PASS // vocab_size)
    tokens = torch.arange(vocab_size, device=logits.device)
    for start in range(0, len(seeded), step):
        part = seeded[start : start + step]
        rows = upload(part, torch.int64, logits.device)
        seeds = upload([draws[row].seed for row in part], torch.int64, logits.device)
        scores = final_logits(logits[rows], [draws[row] for row in part])
        drawn = scores.add_(gumbel_noise(seeds, positions[rows], vocab_size)).argmax(dim=1, keepdim=True)
        logits[rows] = scores.zero_().masked_fill_(tokens != drawn, -math.inf)


def final_logits(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Temperature, min-p, top-k and top-p in vLLM's order, in place.

    vLLM's own top-k and top-p kernels vary with the device and the batch size, and so does their choice among ties.
    """

    def column(values: Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
        return upload(values, dtype, logits.device).unsqueeze(1)

    vocab_size = logits.shape[1]
    if any(draw.temperature != 1 for draw in draws):
        logits /= column([draw.temperature for draw in draws])
    if any(draw.min_p for draw in draws):
        margin = column([math.log(draw.min_p) if draw.min_p else -math.inf for draw in draws])
        logits.masked_fill_(logits < logits.amax(dim=1, keepdim=True) + margin, -math.inf)
    top_k = [min(draw.top_k or vocab_size, vocab_size) for draw in draws]
    if min(top_k) < vocab_size or any(draw.top_p < 1 for draw in draws):
        outside = _outside_top(logits, column(top_k, torch.int64), column([draw.top_p for draw in draws]))
        logits.masked_fill_(outside, -math.inf)
    return logits


def _outside_top(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Top-k keeps all that tie with the k-th. Top-p drops the lower ids of a tie first, and never the last token."""
    vocab_size = logits.shape[1]
    ascending, ids = logits.sort(dim=1, stable=True)
    ascending.masked_fill_(ascending < ascending.gather(1, vocab_size - top_k), -math.inf)
    dropped = ((ascending.softmax(dim=1).cumsum(dim=1) <= 1 - top_p) & (top_p < 1)) | (ascending == -math.inf)
    # Comparing with the first token that is kept saves a scatter, which is slow on an NPU.
    first = dropped[:, :-1].sum(dim=1, keepdim=True)
    lowest, lowest_id = ascending.gather(1, first), ids.gather(1, first)
    return (logits < lowest) | ((logits == lowest) & (torch.arange(vocab_size, device=logits.device) < lowest_id))
