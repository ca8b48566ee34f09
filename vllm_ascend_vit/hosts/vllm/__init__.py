"""The vLLM plugin. vLLM calls `register` in each of its processes.

This module holds the off switch, so it imports nothing that could fail.
"""

import logging
import os
from contextlib import suppress
from multiprocessing import parent_process

from vllm_ascend_vit import PREFIX

logger = logging.getLogger(__name__)

_OFF = ("0", "false", "f", "off", "no", "n")


def register() -> None:
    logging.getLogger("vllm_ascend_vit").parent = logging.getLogger("vllm")  # for its handlers and level

    # vLLM warns of a variable that it does not know, or with --fail-on-environ-validation refuses to start.
    with suppress(Exception):
        from vllm.envs import environment_variables

        for name in os.environ:
            if name.startswith(PREFIX):
                environment_variables.setdefault(name, lambda: None)

    switch = os.getenv(f"{PREFIX}ENABLE", "").strip().lower()
    if switch in _OFF:
        return _say_off(f"{PREFIX}ENABLE is false")
    try:
        from vllm_ascend_vit.settings import settings
    except Exception as error:  # a broken installation can raise anything
        return _give_up(error, required=switch == "required")

    given = settings()
    try:
        from vllm_ascend_vit.hosts.vllm.registry import install

        install()
    except Exception as error:  # and so can a vLLM that has changed
        return _give_up(error, required=switch == "required" or given.portable_sampling)
    if given.portable_sampling:
        from vllm_ascend_vit.hosts.vllm import sampling

        sampling.install()


def _give_up(error: Exception, required: bool) -> None:
    reason = f"loading it raised {type(error).__name__}: {error}"
    if required:
        raise RuntimeError(f"the settings need vllm-ascend-vit, but {reason}") from error
    _say_off(reason)


def _say_off(reason: str) -> None:
    if parent_process() is None:
        logger.warning("vllm-ascend-vit is off: %s", reason)
