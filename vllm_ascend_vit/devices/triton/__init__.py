"""Our accelerator kernels: one Triton source for Ascend, CUDA and XPU."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from vllm_ascend_vit.devices.base import Candidate
from vllm_ascend_vit.devices.triton.launcher import Launcher

MODULES = {"mrope": "mrope", "rotary_pack": "rotary_pack", "add_layer_norm": "add_norm", "add_rms_norm": "add_norm"}


def triton_candidates(op: str, launcher: Launcher) -> list[Candidate]:
    """Our kernel for `op`, if we have one and Triton is installed."""
    if op not in MODULES or find_spec("triton") is None:
        return []

    def run(*args: Any, **kwargs: Any) -> Any:
        # Imported on first use, so that a broken Triton fails the self-check rather than the model's loading.
        return getattr(import_module(f"{__name__}.{MODULES[op]}"), op)(launcher, *args, **kwargs)

    return [Candidate("triton", run, ours=True)]
