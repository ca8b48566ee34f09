import os

import pytest

from tests.ascend.hardware import ACCELERATOR

if ACCELERATOR is None:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import

pytest.register_assert_rewrite("tests.ascend.cases", "tests.ascend.compilers", "tests.ascend.stand_in")
