"""Portable sampling: a logits processor that draws the tokens of seeded requests with hashed noise."""

import logging
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import vllm.envs
from vllm.distributed import get_pp_group, get_tp_group
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.worker_base import WorkerWrapperBase

from vllm_ascend_vit.hosts.vllm import probes
from vllm_ascend_vit.hosts.vllm.sampling.entry_point import offer_entry_point
from vllm_ascend_vit.hosts.vllm.sampling.obstacles import config_obstacle, runner_obstacle
from vllm_ascend_vit.settings import PREFIX

logger = logging.getLogger(__name__)


@cache
def install() -> None:
    """Have this process's vLLM load the processor, and stop its start where the processor could not do its job."""
    runner = "v2" if probes.runner_v2_takes_processors() else "v1"
    if runner == "v1" and vllm.envs.VLLM_USE_V2_MODEL_RUNNER:
        _refuse("this vLLM's model runner V2 takes no logits processors; unset VLLM_USE_V2_MODEL_RUNNER")
    offer_entry_point("vllm.logits_processors", f"{__name__}.{runner}:PortableSampling")
    # A processor that vLLM passes over cannot object, so the checks are made from outside.
    _follow(EngineArgs, "create_engine_config", lambda _, config: _refuse(config_obstacle(config)))
    _follow(WorkerWrapperBase, "initialize_from_config", lambda wrapper, _: _check_worker(wrapper.worker))


def _check_worker(worker: Any) -> None:
    if worker.vllm_config.model_config.runner_type == "pooling" or not get_pp_group().is_last_rank:
        return  # it never samples
    _refuse(config_obstacle(worker.vllm_config) or runner_obstacle(worker.model_runner))
    if get_tp_group().is_first_rank:
        logger.info("vllm-ascend-vit: portable sampling is on")


def _refuse(reason: str | None) -> None:
    if reason:
        raise ValueError(f"{PREFIX}PORTABLE_SAMPLING cannot be used: {reason}")


def _follow(owner: type, name: str, check: Callable[[Any, Any], None]) -> None:
    """After each call of the method, pass its instance and its result to `check`."""
    method = getattr(owner, name)

    @wraps(method)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        check(self, result)
        return result

    setattr(owner, name, checked)
