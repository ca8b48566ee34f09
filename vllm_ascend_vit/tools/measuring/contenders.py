"""The towers that a benchmark can time. Each is built on its own ranks, from the same weights."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

from torch import Tensor

from vllm_ascend_vit.hosts.transformers import VisionTower, accelerate
from vllm_ascend_vit.hosts.transformers.stock import stock_embeddings
from vllm_ascend_vit.planning.plan import Grid
from vllm_ascend_vit.planning.shape import AudioShape, TowerShape
from vllm_ascend_vit.tools.ranks import Rank

Encode = Callable[[Tensor, Sequence[Grid]], Tensor]


class Contender(NamedTuple):
    name: str
    ranks: int
    build: Callable[[Rank, Any], Encode]
    """From a rank and a transformers tower that it may keep."""


def installed(shape: TowerShape, ranks: int) -> list[Contender]:
    """Ours first, then each peer in each of its modes. On a CPU, one rank has all the cores."""
    vision = not isinstance(shape, AudioShape)
    contenders = [Contender("ours", ranks, vision_tower)] if vision else []
    contenders.append(Contender("ours, accelerate", ranks, accelerated))
    if find_spec("vllm"):
        contenders.append(Contender("vLLM", 1, partial(stock_vllm, mode="weights")))
        if ranks > 1 and vision:
            contenders.append(Contender("vLLM, data mode", ranks, partial(stock_vllm, mode="data")))
        if ranks > 1 and shape.heads % ranks == 0:
            contenders.append(Contender("vLLM, weights mode", ranks, partial(stock_vllm, mode="weights")))
    return [*contenders, Contender("transformers", 1, stock_transformers)]


def vision_tower(rank: Rank, tower: Any) -> Encode:
    return VisionTower(tower, rank.group)


def accelerated(rank: Rank, tower: Any) -> Encode:
    return stock_transformers(rank, accelerate(tower, rank.group))


def stock_transformers(rank: Rank, tower: Any) -> Encode:
    return partial(stock_embeddings, tower)


def stock_vllm(rank: Rank, tower: Any, mode: Literal["weights", "data"]) -> Encode:
    # vLLM reads these as it is imported. Its log would go to standard output, where the results do.
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_STREAM="ext://sys.stderr")
    logging.disable(logging.WARNING)
    from vllm_ascend_vit.hosts.vllm.stock_tower import StockTower

    return StockTower(tower, mode)
