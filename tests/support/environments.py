"""The checkout, and the interpreters that `make test` sets up in it."""

import os
from pathlib import Path

from tests.support.forked_servers import forked
from vllm_ascend_vit.tools.server import serve

ROOT = Path(__file__).parents[2]
PYTHONS = {"0.23": ROOT / ".venv-vllm023/bin/python", "0.36": ROOT / ".venv/bin/python"}
if "TEST_VLLM" in os.environ:  # from `make test-version`
    PYTHONS = {os.environ["TEST_VLLM"]: ROOT / f".venv-vllm-{os.environ['TEST_VLLM']}/bin/python"}

# With these vLLM 0.36 takes Triton to be usable, and so runs the accelerators' model runner, its kernels interpreted.
GPU_RUNNER = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def serve_on(version, model, *, gpu_runner=False, compiled=False, env=None, args=(), **options):
    """`serve` in that version's environment, without what only costs a test time."""
    defaults = {"PYTHONPATH": str(ROOT)}  # for the tests' worker extensions
    if gpu_runner and version == "0.36":
        defaults |= GPU_RUNNER
    if version == "0.23" and not compiled:  # or it compiles a few helpers, for longer than all of a test's requests
        defaults["TORCH_COMPILE_DISABLE"] = "1"
    if "TEST_VLLM" not in os.environ:  # a check of a release starts its servers as users do
        options["start"] = forked
    args = ["--kv-cache-memory-bytes", 2**27, *args]  # each rank fills it with zeros
    return serve(model, python=PYTHONS[version], compiled=compiled, env=defaults | (env or {}), args=args, **options)
