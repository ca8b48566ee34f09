"""The towers that a benchmark can time. Each is built on its own ranks, from the same weights."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from vllm_ascend_vit.hosts.transformers import VisionTower, accelerate
from vllm_ascend_vit.planning.plan import Grid
from vllm_ascend_vit.planning.shape import TowerShape
from vllm_ascend_vit.ranks import Rank

Encode = Callable[[Tensor, Sequence[Grid]], Tensor]


class Contender(NamedTuple):
    name: str
    ranks: int
    build: Callable[[Rank, Any], Encode]
    """From a rank and a transformers vision model that it may keep."""


def installed(shape: TowerShape, ranks: int) -> list[Contender]:
    """Ours first, then each peer in each of its modes. On a CPU, one rank has all the cores."""
    contenders = [Contender("ours", ranks, vision_tower), Contender("ours, accelerate", ranks, accelerated)]
    if find_spec("vllm"):
        contenders.append(Contender("vLLM", 1, partial(stock_vllm, mode="weights")))
        if ranks > 1:
            contenders.append(Contender("vLLM, data mode", ranks, partial(stock_vllm, mode="data")))
        if ranks > 1 and shape.heads % ranks == 0:
            contenders.append(Contender("vLLM, weights mode", ranks, partial(stock_vllm, mode="weights")))
    return [*contenders, Contender("transformers", 1, stock_transformers)]


def vision_tower(rank: Rank, visual: Any) -> Encode:
    return VisionTower(visual, rank.group)


def accelerated(rank: Rank, visual: Any) -> Encode:
    return stock_transformers(rank, accelerate(visual, rank.group))


def stock_transformers(rank: Rank, visual: Any) -> Encode:
    def encode(pixel_values: Tensor, grids: Sequence[Grid]) -> Tensor:
        output = visual(pixel_values, grid_thw=torch.tensor(grids, device=rank.device))
        return torch.cat([output.pooler_output, *output.deepstack_features], dim=1)

    return encode


def stock_vllm(rank: Rank, visual: Any, mode: Literal["weights", "data"]) -> Encode:
    # vLLM reads these as it is imported. Its log would go to standard output, where the results do.
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_STREAM="ext://sys.stderr")
    logging.disable(logging.WARNING)
    from vllm_ascend_vit.hosts.vllm.stock_tower import StockTower

    return StockTower(visual, mode)
