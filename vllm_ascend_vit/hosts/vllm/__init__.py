"""The vLLM plugin. vLLM calls `register` in each of its processes."""

import logging
import os
from functools import partial

from vllm_ascend_vit import __version__
from vllm_ascend_vit.settings import PREFIX, VARIABLES, settings

SUPPORTED_VERSIONS = ("0.23", "0.35", "0.36")

logger = logging.getLogger(__name__)


def unsupported_version(version: str) -> str | None:
    """Why we leave this vLLM alone, or None if we support it."""
    if ".".join(version.split(".")[:2]) in SUPPORTED_VERSIONS:
        return None
    return f"vLLM {version} is not supported, only {', '.join(SUPPORTED_VERSIONS)}"


def register() -> None:
    import vllm
    import vllm.envs

    logging.getLogger("vllm_ascend_vit").parent = logging.getLogger("vllm")  # for its handlers and level

    # vLLM keys compiled graphs on the variables that it knows, and warns of the others. This is needed even when we
    # are off, or switching us on would reuse a stock graph.
    vllm.envs.environment_variables.update({name: partial(os.getenv, name) for name in VARIABLES})
    vllm.envs.environment_variables[PREFIX + "VERSION"] = lambda: __version__

    reason = unsupported_version(vllm.__version__) if settings().enable else f"{PREFIX}ENABLE is false"
    if reason:
        if settings().enable and settings().portable_sampling:
            raise ValueError(f"{PREFIX}PORTABLE_SAMPLING cannot be used: {reason}")
        # 0.36 loads plugins before it sets up logging, when anything below a warning is dropped.
        logger.warning("vllm-ascend-vit is off: %s", reason)
        return

    from vllm_ascend_vit.hosts.vllm.registry import extend_registered_models

    extend_registered_models()
    if settings().portable_sampling:
        from vllm_ascend_vit.hosts.vllm import sampling

        sampling.install()
