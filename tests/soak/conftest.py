import os

import pytest

from vllm_ascend_vit.tools.ranks import RankPool


@pytest.fixture(scope="module")
def on_two_ranks():
    """Each rank's `function(...)`. Every frame is shared, so that our tower shows itself by its exchanges."""
    pools = []

    def run(function, *arguments, **options):
        def on_rank(rank):
            os.environ["VLLM_ASCEND_VIT_PLAN"] = "shared"
            return function(*arguments, **options)

        if not pools:
            pools.append(RankPool(2, "cpu"))
        try:
            return pools[0].run(on_rank)
        except BaseException:
            pools.clear()  # a failure ends the pool
            raise

    yield run
    for pool in pools:
        pool.close()
