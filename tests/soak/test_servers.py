"""Two ranks beside pipeline or data parallelism, so that the tower's group is not the world; and video pruning."""

import re

import pytest

from tests.serving.recording import plans_in
from tests.soak.traffic import ARGS, SHARE_EVERY_FRAME, mixed_requests, send, wrong_answers
from tests.support.checkpoints import random_checkpoint
from tests.support.environments import serve_on
from vllm_ascend_vit.tools.server import STOCK

REQUESTS = [request for request in mixed_requests(40) if request.kind != "disconnect"]
# With pruning on, vLLM's own positions go wrong when a prefill resumes at certain places, so none is cut or cached.
PRUNING = ["--video-pruning-rate", 0.5, "--max-num-batched-tokens", 4096, "--no-enable-prefix-caching"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Experts tie the replicas of data parallelism into one world; those of a dense model never meet."""
    return random_checkpoint(tmp_path_factory.mktemp("model"), moe=True)


@pytest.fixture(scope="module")
def stock(checkpoint):
    with serve_on("0.36", checkpoint, args=[*ARGS, *PRUNING], env=STOCK) as server:
        return send(server, REQUESTS)


def sharers_of_right_answers(checkpoint, stock, version, args):
    """Compare with stock's answers, and count the workers that ran a share of a frame."""
    # The reference prunes, which changes its answers about videos only.
    pairs = [pair for pair in zip(REQUESTS, stock, strict=True) if args == PRUNING or pair[0].kind != "video"]
    requests, expected = zip(*pairs, strict=True)
    with serve_on(version, checkpoint, tp=2, args=[*ARGS, *args], env=SHARE_EVERY_FRAME) as server:
        start = len(server.log)
        answers = send(server, requests)
        log = server.log[start:]
    assert wrong_answers(requests, answers, expected) == []
    assert all(plan.ranks == 2 and plan.shared for plan in plans_in(log))
    # vLLM writes a prefix apart from its line, so the API server's can land on a worker's line.
    return len(set(re.findall(r"\(Worker\w* pid=(\d+)\)[^(\n]*vllm-ascend-vit: rank", log)))


def test_video_pruning(checkpoint, stock):
    assert sharers_of_right_answers(checkpoint, stock, "0.36", PRUNING) == 2


def test_pipeline_parallel_shares_within_the_first_stage(checkpoint, stock):
    # 0.23 can't build Qwen3-VL-MoE in stages.
    assert sharers_of_right_answers(checkpoint, stock, "0.36", ["--pipeline-parallel-size", 2]) == 2


def test_data_parallel_shares_within_each_replica(checkpoint, stock):
    # 0.36 wants a NUMA node for each CPU worker.
    args = ["--data-parallel-size", 2, "--api-server-count", 1]
    assert sharers_of_right_answers(checkpoint, stock, "0.23", args) == 4
