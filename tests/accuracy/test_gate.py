"""The accuracy gate: stock vLLM and ours on two ranks, with the trained test model and the real AISBench."""

import json
import subprocess
import sys

import psutil
import pytest

from benchmarks.textvqa.servers import shared_patches, state_of
from tests.accuracy.support import authors_layout, command
from tests.support.environments import ROOT
from tests.support.tables import held_out
from vllm_ascend_vit.tools.server import cpu_arguments, cpu_environment

EXAMPLES = held_out(300)
TIMED = 24
PATCH = 16


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    """The command's exit status and its folder. What it prints goes to the terminal."""
    folder = authors_layout(tmp_path_factory.mktemp("tables"), EXAMPLES)
    options = ["--min-score", 98, "--max-gap", 0.5, "--share-frames", "--timed", TIMED, "--max-tokens", 8]
    words = command(folder, *options, "--timeout", 600, "--", *cpu_arguments(tp=2))
    status = subprocess.run(words, cwd=ROOT, env=cpu_environment(sys.executable)).returncode
    (run,) = (folder / "runs").iterdir()
    return status, run


@pytest.fixture(scope="module")
def report(gate):
    return json.loads((gate[1] / "report.json").read_text())


@pytest.fixture(scope="module")
def logs(gate):
    return {side: (gate[1] / side / "server.log").read_text() for side in ("stock", "ours")}


def test_we_score_98_and_within_half_a_point_of_stock(gate, report):
    assert (gate[0], report["questions"]) == (0, 300)
    assert report["ours"]["score"] >= 98
    assert abs(report["ours"]["score"] - report["stock"]["score"]) <= 0.5


def test_stock_was_stock_and_ours_was_ours(report):
    assert report["stock"]["evidence"] == ["vllm-ascend-vit is off: VLLM_ASCEND_VIT_ENABLE is false"]
    assert "our tower (2 rank(s)" in report["ours"]["evidence"][0]
    assert "our mrope" in report["ours"]["evidence"][0]


def test_both_ranks_shared_every_picture_and_no_cache_answered_a_timed_one(report, logs):
    shared = shared_patches(logs["ours"].partition("Application startup complete")[2])
    asked = EXAMPLES + EXAMPLES[:TIMED]
    assert len(shared) == 2
    assert sum(shared) == sum(one.picture.width * one.picture.height for one in asked) // PATCH**2
    assert f"{shared[0]}, {shared[1]}" in report["ours"]["evidence"][1]


@pytest.mark.parametrize("side", ["stock", "ours"])
def test_performance_mode_gave_its_figures(report, side):
    speed = report[side]["speed"]
    assert speed["requests"] == TIMED
    assert all(figure > 0 for figure in speed.values())


@pytest.mark.parametrize(("side", "other"), [("stock", "ours"), ("ours", "stock")])
def test_neither_log_passes_for_the_other(logs, side, other):
    with pytest.raises(RuntimeError, match="not what it should be"):
        state_of(side, logs[other])


def test_a_log_without_sharing_on_each_rank_is_refused(logs):
    one_rank = "\n".join(line for line in logs["ours"].splitlines() if "rank 1 of 2" not in line)
    one_whole = logs["ours"].replace("shared, 0 whole", "shared, 4 whole", 1)
    for log in (logs["stock"], one_rank, one_whole):
        with pytest.raises(RuntimeError, match="every frame was to be shared"):
            shared_patches(log)


def test_no_process_still_writes_to_a_log(gate):
    open_files = [file.path for one in psutil.process_iter(["open_files"]) for file in one.info["open_files"] or []]
    assert not [path for path in open_files if path.startswith(str(gate[1]))]
