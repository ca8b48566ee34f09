"""The checkout, and the interpreters that `make test` sets up in it."""

import os
from pathlib import Path

from vllm_ascend_vit.tools.server import serve

ROOT = Path(__file__).parents[2]
PYTHONS = {"0.23": ROOT / ".venv-vllm023/bin/python", "0.36": ROOT / ".venv/bin/python"}
if "TEST_VLLM" in os.environ:  # from `make test-version`
    PYTHONS = {os.environ["TEST_VLLM"]: ROOT / f".venv-vllm-{os.environ['TEST_VLLM']}/bin/python"}


def serve_on(version, model, *, compiled=False, env=None, **options):
    """An eager vLLM still compiles a few helpers, for longer than all of a test's requests. 0.23 can do without."""
    env = ({"TORCH_COMPILE_DISABLE": "1"} if version == "0.23" and not compiled else {}) | (env or {})
    return serve(model, python=PYTHONS[version], compiled=compiled, env=env, **options)
