import os

import pytest

from tests.support.checkpoints import random_checkpoint
from tests.support.groups import Groups
from vllm_ascend_vit.settings import settings
from vllm_ascend_vit.tools.ranks import PRELOADED

# Many ranks build vLLM's tower as a peer, and each would take seconds to import it.
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
PRELOADED.append("vllm_ascend_vit.hosts.vllm.stock_tower")


@pytest.fixture(scope="session")
def groups():
    pool = Groups()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Four heads of 72."""
    return random_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def set_settings(monkeypatch):
    """Set VLLM_ASCEND_VIT_* variables, by the rest of their names, for one test in this process."""

    def change(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"VLLM_ASCEND_VIT_{name}", value)
        settings.cache_clear()

    yield change
    settings.cache_clear()
