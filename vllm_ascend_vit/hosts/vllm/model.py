"""vLLM's model class, with our tower, mrope and prefill put into each instance."""

import logging
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group

from vllm_ascend_vit import __version__
from vllm_ascend_vit.hosts.vllm.attention import attention_layers, fuse_mrope, mrope_obstacle
from vllm_ascend_vit.hosts.vllm.obstacles import tower_obstacle
from vllm_ascend_vit.hosts.vllm.tower import Towers
from vllm_ascend_vit.hosts.vllm.whole_weights import whole_weights
from vllm_ascend_vit.settings import settings

logger = logging.getLogger(__name__)


@cache
def extend(base: Any) -> type:
    class Extended(base):
        def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
            obstacle = tower_obstacle(vllm_config, prefix)
            with nullcontext() if obstacle else whole_weights(vllm_config):
                super().__init__(vllm_config=vllm_config, prefix=prefix)
            outcomes = _adopt_towers(self, vllm_config, obstacle) | {"mrope": _adopt_mrope(self)}
            _report(outcomes | _adopt_prefill(self, vllm_config))

    return _named_as(base, Extended)


@cache
def extend_text_only(base: Any) -> type:
    class Extended(base):
        def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            _report(_adopt_prefill(self, vllm_config))

    return _named_as(base, Extended)


def _named_as(base: type, extended: type) -> type:
    """Speculative decoding and quantisation configs match on the class's name."""
    extended.__name__, extended.__qualname__ = base.__name__, base.__qualname__
    return extended


class _Outcome(NamedTuple):
    ours: bool
    detail: str


def _adopt_towers(model: Any, vllm_config: VllmConfig, obstacle: str | None) -> dict[str, _Outcome]:
    towers = {} if obstacle else Towers(model, vllm_config).by_name
    if not towers:
        return {"tower": _Outcome(False, obstacle or "its inputs are turned off")}
    model.use_data_parallel = False  # or vLLM would deal the images out before they reach us
    ranks = get_tp_group().world_size
    return {name: _Outcome(True, f"{ranks} rank(s), {tower.setup.kernels}") for name, tower in towers.items()}


def _adopt_mrope(model: Any) -> _Outcome:
    layers = attention_layers(model)
    obstacle = mrope_obstacle(layers)
    return _Outcome(False, obstacle) if obstacle else _Outcome(True, f"mrope={fuse_mrope(layers)}")


def _adopt_prefill(model: Any, vllm_config: VllmConfig) -> dict[str, _Outcome]:
    """Nothing, unless sequence parallelism was asked for."""
    min_tokens = settings().sp_min_tokens
    if min_tokens is None:
        return {}
    from vllm_ascend_vit.hosts.vllm.sequence_parallel import shard_long_steps

    return {"prefill": _Outcome(*shard_long_steps(model, vllm_config, min_tokens))}


def _report(outcomes: dict[str, _Outcome]) -> None:
    if get_tp_group().is_first_rank and get_pp_group().is_first_rank:
        parts = [f"{'our' if ours else 'stock'} {part} ({detail})" for part, (ours, detail) in outcomes.items()]
        state = f"{__version__} is on" if any(outcome.ours for outcome in outcomes.values()) else "is off"
        logger.info("vllm-ascend-vit %s: %s", state, ", ".join(parts))
