"""Large pictures and MP4 files through real servers, which send them to their workers in shared memory."""

import base64
import functools
import json
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.serving.recording import plans_in
from tests.soak.traffic import ARGS, ASKED, SHARE_EVERY_FRAME, Request, send, wrong_answers
from tests.support.checkpoints import random_checkpoint
from tests.support.environments import PYTHONS, ROOT, serve_on
from tests.support.videos import moving_pictures, write_video
from vllm_ascend_vit.tools.chat import chat_request
from vllm_ascend_vit.tools.server import STOCK, cpu_environment

ENV = SHARE_EVERY_FRAME | {"VLLM_ASCEND_VIT_ENABLE": "required", "VLLM_SERVER_DEV_MODE": "1"}
SHARED_FILE = "memfd:vllm-ascend-vit"


def large_picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(50, 70, 3), dtype=np.uint8)).resize(
        (710, 515)
    )


def about_a_video(path, pictures, **options):
    write_video(path, pictures, **options)
    body = chat_request("What happens?", **ASKED)
    url = f"data:video/mp4;base64,{base64.b64encode(path.read_bytes()).decode()}"
    body["messages"][0]["content"].append({"type": "video_url", "video_url": {"url": url}})
    return Request("video", body)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("model"), max_pixels=2**19)


@pytest.fixture(scope="module")
def requests(tmp_path_factory):
    folder, (first, second) = tmp_path_factory.mktemp("videos"), moving_pictures(2)
    image = Request("image", chat_request(large_picture(0), "What is this?", **ASKED))
    return [
        about_a_video(folder / "slides.mov", [first] * 40 + [second] * 40, codec="png", pixels="rgb24"),
        about_a_video(folder / "moving.mp4", moving_pictures(80)),
        image,
        image,
        Request("new question", chat_request("And now?", large_picture(0), **ASKED)),
        Request("images", chat_request(large_picture(1), large_picture(0).resize((90, 60)), "Which?", **ASKED)),
    ]


@pytest.fixture(scope="module")
def stock(checkpoint, requests):
    @functools.cache
    def answers(version):
        with serve_on(version, checkpoint, args=ARGS, env=STOCK) as server:
            return send(server, requests)

    return answers


@pytest.fixture(scope="module", params=PYTHONS)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def ours(checkpoint, version):
    args = [*ARGS, "--enable-scale-out"] if version == "0.36" else ARGS  # for /render
    with serve_on(version, checkpoint, tp=2, args=args, env=ENV) as server:
        yield server


def test_the_answers_are_stocks_and_a_repeated_frame_runs_once(ours, requests, stock, version):
    start = len(ours.log)
    answers = send(ours, requests[:1])
    plans = plans_in(ours.log[start:])
    assert wrong_answers(requests, answers + send(ours, requests[1:]), stock(version)) == []
    assert "our image preprocessing (" in ours.log
    assert sum(plan.patches for plan in plans) == 2 * 4 * 6 < plans[0].total


def shared_files(server):
    """How many the server's processes hold open, and how many they have mapped."""
    opened = mapped = 0
    for process in psutil.Process(server.pid).children(recursive=True):
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                opened += SHARED_FILE in str(link.readlink())
        mapped += Path(f"/proc/{process.pid}/maps").read_text().count(SHARED_FILE)
    return opened, mapped


def test_clients_that_hang_up_leave_no_shared_memory(ours):
    options = {"max_tokens": 500, "ignore_eos": True, "stream": True}
    send(ours, [Request("disconnect", chat_request(large_picture(seed), **options)) for seed in range(10, 22)])
    for seed in (30, 31):  # the first waits for what was still queued
        ours.chat(large_picture(seed), max_tokens=1)
    ours.chat("Text.", max_tokens=1)
    # The engine closes a file when it writes the next.
    assert shared_files(ours) == (1, 0)


def test_render_gives_vllms_own_form(ours):
    reply = ours.post("/v1/chat/completions/render", **chat_request(large_picture(40), "What is this?"))
    (item,) = reply["features"]["kwargs_data"]["image"]
    assert b"pixel_values" in base64.b64decode(item)


def test_vllms_shared_memory_cache(checkpoint, requests, stock):
    args = [*ARGS, "--mm-processor-cache-type", "shm", "--mm-processor-cache-gb", 0.25]
    with serve_on("0.36", checkpoint, tp=2, args=args, env=ENV) as server:
        assert wrong_answers(requests, send(server, requests), stock("0.36")) == []


OFFLINE = """
import json, sys, vllm
llm = vllm.LLM(sys.argv[1], dtype="float32", enforce_eager=True, max_model_len=4096, kv_cache_memory_bytes=2**25)
options = vllm.SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=5)
results = llm.chat(json.load(sys.stdin), options, use_tqdm=False)
print("RESULT", [[sorted(one.logprob for one in step.values()) for step in x.outputs[0].logprobs] for x in results])
"""


def test_the_offline_llm(checkpoint, requests, stock):
    """On one rank, so that vLLM itself moves the patches to the device."""
    messages = json.dumps([request.body["messages"] for request in requests])
    env = cpu_environment(PYTHONS["0.36"]) | ENV
    run = subprocess.run(
        [PYTHONS["0.36"], "-c", OFFLINE, checkpoint], input=messages, env=env, cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    logprobs = json.loads(run.stdout.partition("RESULT")[2].splitlines()[0])
    np.testing.assert_allclose(logprobs, [answer.logprobs for answer in stock("0.36")], rtol=0, atol=1e-4)
    assert any(plan.patches < plan.total for plan in plans_in(run.stdout))
