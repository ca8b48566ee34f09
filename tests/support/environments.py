"""The checkout, and the interpreters that `make test` sets up in it."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHONS = {"0.23": ROOT / ".venv-vllm023/bin/python", "0.36": ROOT / ".venv/bin/python"}
if "TEST_VLLM" in os.environ:  # from `make test-version`
    PYTHONS = {os.environ["TEST_VLLM"]: ROOT / f".venv-vllm-{os.environ['TEST_VLLM']}/bin/python"}
