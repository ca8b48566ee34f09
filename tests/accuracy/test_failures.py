"""The command, with the real AISBench, when something is wrong."""

import contextlib
import json
import os
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from benchmarks.textvqa import dataset
from benchmarks.textvqa.aisbench import AISBench
from benchmarks.textvqa.report import Gate
from benchmarks.textvqa.servers import running, state_of
from tests.accuracy.scripted_server import BREAK_OFF, HANG, REFUSE, scripted
from tests.accuracy.support import authors_layout, command, run
from tests.support.environments import ROOT
from tests.support.tables import READER, held_out
from vllm_ascend_vit.tools.server import HOST

EXAMPLES = [replace(example, question=f"question {index}?") for index, example in enumerate(held_out(4))]
RIGHT = {example.question: example.answer for example in EXAMPLES}


@pytest.fixture
def folder(tmp_path):
    return authors_layout(tmp_path / "a folder", EXAMPLES)


@pytest.fixture
def dead_url():
    """Bound, so that nothing else can take the port, but not listening."""
    with socket.socket() as reserved:
        reserved.bind((HOST, 0))
        yield f"http://{HOST}:{reserved.getsockname()[1]}"


def assert_refused(result, message):
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr.partition("error: ")[2]
    assert "Traceback" not in result.stderr


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_server_that_is_down(folder, dead_url):
    assert_refused(run(folder, "--ours-url", dead_url), f"no server answers at {dead_url}")


def test_a_server_that_cannot_start(folder):
    assert_refused(run(folder, "--python", "false"), "vllm serve exited with status 1 before it was ready")


def test_a_server_that_never_gets_ready_is_stopped_with_its_workers(folder):
    python = folder / "python"
    python.write_text('#!/bin/sh\nsleep 60 &\necho "worker $!"\nwait\n')
    python.chmod(0o755)
    result = run(folder, "--python", python, "--timeout", 1)
    assert_refused(result, "vllm serve was not ready after 1")
    with contextlib.suppress(psutil.NoSuchProcess):
        assert not is_alive(psutil.Process(int(result.stderr.rpartition("worker ")[2])))


def test_the_server_gets_the_users_arguments_and_none_of_the_test_models(folder):
    python = folder / "python"
    python.write_text('#!/bin/sh\necho "[$OMP_NUM_THREADS$HF_HUB_OFFLINE$VLLM_WORKER_MULTIPROC_METHOD] $*"\n')
    python.chmod(0o755)
    result = run(folder, "--python", python, "--", "-tp", 8, "--max-model-len", 20000, env={"PATH": os.defpath})
    expected = f"[] -m vllm.entrypoints.cli.main serve {READER} -tp 8 --max-model-len 20000 --served-model-name model"
    assert result.stderr.splitlines()[-1].rpartition(" ")[0] == f"{expected} --host {HOST} --port"


def test_a_missing_image_is_found_before_any_server_starts(folder):
    (folder / "train_images/table3.jpg").unlink()
    assert_refused(run(folder), "1 of 4 images are missing, first table3.jpg")
    assert not (folder / "runs").exists()


def test_a_gap_needs_two_servers(folder, dead_url):
    assert_refused(run(folder, "--ours-url", dead_url, "--max-gap", 1), "--max-gap needs both URLs")


def test_one_failed_request(folder):
    with scripted(RIGHT | {"question 2?": REFUSE}) as server:
        result = run(folder, "--ours-url", server.url)
    assert_refused(result, "1 of 4 requests failed, first question 1002: Internal Server Error")


def test_a_timed_stream_that_breaks_off(folder):
    with (
        scripted(RIGHT | {"question 1?": BREAK_OFF}) as server,
        pytest.raises(RuntimeError, match="1 of 4 requests failed, first question 1001: no whole answer"),
    ):
        AISBench("{question}").speed(running(server.url), dataset.load(folder), folder / "speed", READER)


def test_a_run_that_makes_no_progress(folder):
    with scripted(dict.fromkeys(RIGHT, HANG)) as server:
        assert_refused(run(folder, "--ours-url", server.url, "--timeout", 1), "no progress for 1 s after 0 of 4")


def test_a_signal_leaves_no_process_or_shared_memory_behind(folder):
    with scripted(dict.fromkeys(RIGHT, HANG)) as server:
        process = psutil.Popen(command(folder, "--ours-url", server.url), cwd=ROOT, stderr=subprocess.DEVNULL)
        try:
            assert server.asked.wait(300)
            children = list(filter(is_alive, process.children(recursive=True)))
            mapped = {Path(one.path) for child in children for one in child.memory_maps() if "/psm_" in one.path}
        finally:
            process.terminate()
        assert process.wait(60) == 130
        assert children and not any(map(is_alive, children))
        assert mapped and not any(path.exists() for path in mapped)


def test_a_wrong_answer_is_listed_and_fails_the_gate(folder):
    with scripted(RIGHT) as stock, scripted(RIGHT | {"question 3?": "[wrong]"}) as ours:
        urls = ["--stock-url", stock.url, "--ours-url", f"{ours.url}/v1"]
        result = run(folder, *urls, "--min-score", 98, "--max-gap", 0.5, "--timed", 0)
    assert result.returncode == 1, result.stderr
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    right = RIGHT["question 3?"]
    assert {"1 of 4 answers differ", f"1003 question 3? {right} {right} [wrong]"} <= set(lines)
    assert "score on 4 questions 100.00 75.00" in lines
    assert lines[-1] == "FAILED: ours scores 75.00, under 98; ours and stock are 25.00 points apart, over 0.5"
    (report,) = folder.glob("runs/*/report.json")
    assert [row["question_id"] for row in json.loads(report.read_text())["differences"]] == [1003]


@pytest.mark.parametrize(
    ("stock", "ours", "failures"),
    [
        (98.5, 98.0, []),
        (97.9, 97.9, ["ours scores 97.90, under 98"]),
        (100, 99.4, ["ours and stock are 0.60 points apart, over 0.5"]),
        (99.4, 100, ["ours and stock are 0.60 points apart, over 0.5"]),
    ],
)
def test_each_limit_of_the_gate_fails_by_itself(stock, ours, failures):
    assert Gate(min_score=98, max_gap=0.5).failures({"stock": stock, "ours": ours}) == failures


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("INFO Application startup complete.", "never mentions vllm-ascend-vit"),
        (
            "INFO vllm-ascend-vit 0.1.0 is partly on: stock tower (tower LoRA), our mrope (mrope=cpp)",
            "says: .*stock tower",
        ),
    ],
)
def test_a_server_without_our_tower_is_not_scored_as_ours(log, message):
    with pytest.raises(RuntimeError, match=message):
        state_of("ours", log)
