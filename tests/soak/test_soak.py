"""1,000 mixed requests on two ranks, beside chunked prefill and both caches; then a weight reload."""

import re
import shutil
from typing import NamedTuple

import httpx
import pytest
from safetensors.torch import load_file, save_file

from tests.serving.recording import plans_in
from tests.soak.traffic import ARGS, SHARE_EVERY_FRAME, mixed_requests, same, send, wrong_answers
from tests.support.environments import serve_on
from vllm_ascend_vit.tools.server import STOCK

REQUESTS, WARM_UP, AFTER_RELOAD = 1000, 300, 24
STEP_TOKENS = 96
SOAK_ARGS = [*ARGS, "--max-num-batched-tokens", STEP_TOKENS, "--enable-prefix-caching", "--block-size", 32]
SOAK_ARGS += ["--worker-extension-cls", "tests.soak.memory_probe.MemoryProbe"]
ENV = {"VLLM_SERVER_DEV_MODE": "1"}


class Soak(NamedTuple):
    answers: list
    warm_memory: list[dict]  # on each rank
    final_memory: list[dict]
    metrics: str
    log: str
    reloaded_answers: list


@pytest.fixture(scope="module")
def requests():
    return mixed_requests(REQUESTS)


@pytest.fixture(scope="module")
def retrained(checkpoint, tmp_path_factory):
    """The checkpoint with every weight of its tower changed, and those of the Q/K norms, which our mrope reads."""
    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("retrained"), dirs_exist_ok=True)
    weights = load_file(checkpoint / "model.safetensors")
    changed = {name: weight.flip(0) for name, weight in weights.items() if re.search(r"visual|[qk]_norm", name)}
    save_file(weights | changed, folder / "model.safetensors", {"format": "pt"})
    return folder


def soak(server, requests, retrained):
    def call_workers(method, **options):
        return server.post("/collective_rpc", method=method, kwargs=options)

    def memory():
        server.post("/reset_encoder_cache")  # bounded, but how full it is depends on the order of arrival
        return call_workers("memory")["results"]

    answers = send(server, requests[:WARM_UP])
    warm_memory = memory()
    answers += send(server, requests[WARM_UP:])
    final_memory, log = memory(), server.log
    metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text

    call_workers("reload_weights", weights_path=str(retrained))
    server.post("/reset_prefix_cache?reset_running_requests=true")
    return Soak(answers, warm_memory, final_memory, metrics, log, send(server, requests[:AFTER_RELOAD]))


@pytest.fixture(scope="module")
def stock(checkpoint, requests, retrained):
    with serve_on("0.36", checkpoint, args=SOAK_ARGS, env=ENV | STOCK) as server:
        return soak(server, requests, retrained)


@pytest.fixture(scope="module")
def ours(checkpoint, requests, retrained):
    with serve_on("0.36", checkpoint, tp=2, args=SOAK_ARGS, env=ENV | SHARE_EVERY_FRAME) as server:
        return soak(server, requests, retrained)


def of_kind(requests, answers, *kinds):
    return [answer for request, answer in zip(requests, answers, strict=True) if request.kind in kinds]


def metric(soak, name):
    return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", soak.metrics, re.MULTILINE)))


def test_every_valid_request_gets_stocks_answer(requests, ours, stock):
    assert wrong_answers(requests, ours.answers, stock.answers) == []


def test_corrupt_images_are_refused_as_stock_refuses_them(requests, ours, stock):
    statuses = of_kind(requests, ours.answers, "corrupt")
    assert statuses == of_kind(requests, stock.answers, "corrupt")
    assert all(isinstance(status, int) for status in statuses)


def test_abandoned_requests_are_dropped(requests, ours):
    # Run to their end, they would have made 500 tokens each.
    assert metric(ours, "generation_tokens_total") < 2 * REQUESTS + 100 * len(
        of_kind(requests, ours.answers, "disconnect")
    )


def test_memory_stays_flat(ours):
    for warm, final in zip(ours.warm_memory, ours.final_memory, strict=True):
        # Keeping the embeddings made in between, the least that could leak, would take about 10 MiB.
        assert final["tensors"] - warm["tensors"] < 2**20
        assert final["resident"] - warm["resident"] < 32 * 2**20


def test_both_ranks_share_every_new_frame(requests, ours):
    plans = plans_in(ours.log.partition("Application startup complete")[2])
    first, second = ([plan for plan in plans if plan.rank == rank] for rank in (0, 1))
    assert [plan.total for plan in first] == [a.shared + b.shared for a, b in zip(first, second, strict=True)]
    assert all(plan.shared for plan in plans)
    # Only the tower can have answered these, and the smallest picture has 16 patches.
    assert sum(plan.total for plan in first) >= 16 * len(of_kind(requests, ours.answers, "image", "images", "video"))


def test_prefills_were_chunked_and_caches_were_hit(requests, ours):
    assert max(answer.prompt_tokens for answer in of_kind(requests, ours.answers, "text")) > STEP_TOKENS
    assert metric(ours, "prefix_cache_hits_total") > 0
    assert metric(ours, "mm_cache_hits_total") > 0


def test_a_reload_reaches_our_tower_and_mrope(requests, ours, stock):
    requests, before = requests[:AFTER_RELOAD], ours.answers[:AFTER_RELOAD]
    assert wrong_answers(requests, ours.reloaded_answers, stock.reloaded_answers) == []
    pairs = of_kind(requests, list(zip(ours.reloaded_answers, before, strict=True)), "image", "video", "text")
    assert not any(same(*pair) for pair in pairs)
