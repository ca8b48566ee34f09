"""The checkout, and the interpreters that `make test` sets up in it."""

import os
from pathlib import Path

from vllm_ascend_vit.tools.server import serve

ROOT = Path(__file__).parents[2]
PYTHONS = {"0.23": ROOT / ".venv-vllm023/bin/python", "0.36": ROOT / ".venv/bin/python"}
if "TEST_VLLM" in os.environ:  # from `make test-version`
    PYTHONS = {os.environ["TEST_VLLM"]: ROOT / f".venv-vllm-{os.environ['TEST_VLLM']}/bin/python"}

# With these vLLM 0.36 takes Triton to be usable, and so runs the accelerators' model runner, its kernels interpreted.
GPU_RUNNER = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def serve_on(version, model, *, tp=1, compiled=False, env=None, **options):
    """On 0.36 several ranks get the accelerators' model runner, and one rank the CPU's own."""
    defaults = GPU_RUNNER if version == "0.36" and tp > 1 else {}
    if version == "0.23" and not compiled:  # or it compiles a few helpers, for longer than all of a test's requests
        defaults = {"TORCH_COMPILE_DISABLE": "1"}
    return serve(model, python=PYTHONS[version], tp=tp, compiled=compiled, env=defaults | (env or {}), **options)
