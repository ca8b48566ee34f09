"""The ranks of a tensor-parallel group decide together: one that went its own way would leave the others waiting."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group

from vllm_ascend_vit import PREFIX, __version__
from vllm_ascend_vit.settings import VARIABLES, settings
from vllm_ascend_vit.tower.agreement import require_agreement
from vllm_ascend_vit.validation import describe_error

_ROLL_CALL_SECONDS = 300
_MAY_DIFFER = ("log_plans", "preprocess", "profile")  # a tower compares the profile's contents, not its path


class StandAside(Exception):
    """Why vLLM must keep its own part."""


def roll_call(vllm_config: VllmConfig) -> None:
    """Raise unless every rank runs the plugin, with the same settings.

    A rank with the plugin off joins no collective of ours, so the others look for it in the group's store.
    """
    group = get_tp_group()
    if group.world_size == 1:
        return
    store = group.cpu_group.get_group_store()
    call = store.add(f"vllm-ascend-vit/calls/{group.rank_in_group}", 1)  # a process may build several models
    keys = [f"vllm-ascend-vit/{call}/{rank}" for rank in range(group.world_size)]
    store.set(keys[group.rank_in_group], "present")
    seconds = getattr(vllm_config.parallel_config, "cpu_distributed_timeout_seconds", None) or _ROLL_CALL_SECONDS
    try:
        store.wait(keys, timedelta(seconds=seconds))
    except RuntimeError:
        absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
        raise ValueError(
            f"tensor-parallel rank(s) {absent} did not load vllm-ascend-vit for this model within {seconds} s. Install "
            f"it on every machine, and give all the same {PREFIX}* variables, ENABLE included"
        ) from None
    facts = {name: getattr(settings(), field) for name, field in VARIABLES.items() if field not in _MAY_DIFFER}
    require_agreement({"the version of vllm-ascend-vit": __version__} | facts, group.cpu_group, group.device)


def from_each_rank(value: Any) -> list[Any]:
    group = get_tp_group()
    values = [value] * group.world_size
    if group.world_size > 1:
        dist.all_gather_object(values, value, group=group.cpu_group)
    return values


@contextmanager
def together(doing: str, *fatal: type[Exception]) -> Iterator[None]:
    """If the block raises on any rank, all of them raise the same `StandAside`. `fatal` errors stop the server."""
    reason = None
    try:
        yield
    except fatal:
        raise
    except StandAside as error:
        reason = str(error)
    except Exception as error:  # a host that has changed can fail in any way
        reason = f"{doing} {describe_error(error)}"
    reasons = from_each_rank(reason)
    for rank, reason in enumerate(reasons):
        if reason:
            raise StandAside(reason if all(reasons) else f"{reason}, on rank {rank}")
