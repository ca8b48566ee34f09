import functools

import pytest

from tests.serving.recording import record
from tests.support.checkpoints import random_checkpoint
from vllm_ascend_vit.tools.server import STOCK

# With the plugin off, none of these may stop a server.
BAD_SETTINGS = {
    "VLLM_ASCEND_VIT_PLAN": "sideways",
    "VLLM_ASCEND_VIT_PALN": "auto",
    "VLLM_ASCEND_VIT_SERVICE_HOST": "127.0.0.1",
}


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return {kind: random_checkpoint(tmp_path_factory.mktemp(kind), moe=kind == "moe") for kind in ("dense", "moe")}


@pytest.fixture(scope="session")
def stock(checkpoints):
    """What a version of vLLM answers with the plugin off.

    In float32, ranks and compilation change only the rounding, so one eager rank is the reference for them all.
    """
    env, args = STOCK | BAD_SETTINGS, ["--fail-on-environ-validation"]
    return functools.cache(lambda version, kind: record(checkpoints[kind], version, env=env, args=args))
