import json
import os
import signal
import socket
import subprocess
import sys
import threading
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from vllm_ascend_vit import collectives
from vllm_ascend_vit.devices import DEVICES
from vllm_ascend_vit.devices.base import Candidate
from vllm_ascend_vit.tools.checking import installation, machine, probes
from vllm_ascend_vit.tools.checking.privacy import anonymous
from vllm_ascend_vit.tools.ranks import RankPool

SMALL = ("--model", Path(__file__).parents[1] / "reader" / "model")


class Report(NamedTuple):
    code: int
    text: str
    findings: dict

    def having(self, status):
        return {name for name, finding in self.findings.items() if finding["status"] == status}


def read(code, text):
    report = json.loads(text, parse_constant=pytest.fail)  # NaN and Infinity are not JSON
    findings = {one["name"]: one for section in report.values() if isinstance(section, list) for one in section}
    assert report["ok"] == (code == 0)
    assert all(finding["advice"] for finding in findings.values() if finding["status"] != "ok")
    return Report(code, text, findings)


@pytest.fixture
def doctor(command, set_settings):
    set_settings()
    return lambda *arguments: read(*command("doctor", "--json", *SMALL, *arguments)[:2])


@pytest.fixture
def in_each_rank(monkeypatch):
    def arrange(change):
        def start(*arguments):
            pool = RankPool(*arguments)
            pool.run(change)
            return pool

        monkeypatch.setattr(machine, "RankPool", start)

    return arrange


def test_a_healthy_machine_passes(doctor):
    report = doctor("--ranks", 3, "--dtype", "float32")
    assert report.code == 0 and report.having("ok") == set(report.findings)
    assert report.findings["torch"]["detail"] == version("torch")
    assert {"all-to-all, uneven", "all-gather", "mrope"} <= set(report.findings)
    (lone,) = report.findings["attention"]["candidates"]
    assert lone["chosen"] and lone["seconds"] is None
    timed = report.findings["gelu"]["candidates"]
    assert sum(one["chosen"] for one in timed) == 1 and all(one["seconds"] > 0 for one in timed)


def test_the_text_shows_a_pinned_candidate_as_untimed(command, set_settings):
    set_settings(KERNELS="gelu=cpp,mrope=absent")
    ran = command("doctor", *SMALL)
    text = " ".join(ran.out.split())
    assert "not timed, chosen" in text and "inf" not in text
    assert "pins mrope=absent, but the candidates here are reference, cpp Pin another" in text
    assert ran.code == 1 and "these checks failed: mrope" in ran.error


def test_a_bad_setting_is_reported_and_the_rest_still_runs(doctor, set_settings):
    set_settings(PLAN="sideways")
    report = doctor()
    assert report.having("failed") == {"settings"}
    assert "VLLM_ASCEND_VIT_PLAN=sideways" in report.findings["settings"]["detail"]
    assert {"mrope", "all-gather"} <= report.having("ok")


def test_an_absent_device_is_reported(doctor):
    report = doctor("--device", "xpu")
    assert report.having("failed") == {"ranks"}
    assert "this machine has: cpu" in report.findings["ranks"]["detail"]


def break_three_things(rank):
    offered = DEVICES["cpu"].tower_candidates

    def candidates(op, spec):
        if op == "rotary_pack" and rank.index == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return [Candidate("vendor", vendor_gelu)] if op == "gelu" else offered(op, spec)

    def vendor_gelu(x):
        raise RuntimeError(f"{socket.gethostname()} refused {os.environ['HF_TOKEN']} in /home/alice/lib/op.so")

    def gather_backwards(gathered, shard, group):
        gather(gathered, shard, group=group)
        gathered.copy_(gathered.roll(len(shard), 0))

    DEVICES["cpu"].tower_candidates = candidates
    gather, collectives._all_gather = collectives._all_gather, gather_backwards


def test_a_dead_rank_a_bad_kernel_and_a_bad_collective_are_each_reported(doctor, in_each_rank, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up_for_this_test")
    in_each_rank(break_three_things)
    report = doctor("--ranks", 2)
    assert (report.having("failed"), report.having("warning")) == ({"rotary_pack", "all-gather"}, {"gelu"})
    assert "rank 1 died" in report.findings["rotary_pack"]["detail"]
    assert "elements are wrong, first [0, 0]" in report.findings["all-gather"]["detail"]
    assert "<host> refused <secret> in <folder>/op.so" in report.findings["gelu"]["candidates"][1]["failure"]


def test_heads_that_a_round_trip_would_put_back_are_caught():
    def reversed_heads(rank, *arguments):
        exchange = probes.all_to_all_3d
        probes.all_to_all_3d = lambda x, to_heads, *more, **options: (
            exchange(x, True, *more, **options).flip(1) if to_heads else exchange(x.flip(1), False, *more, **options)
        )
        return probes.exchange(rank, *arguments)

    ranks = machine.Ranks(2, "cpu", 60, default_settings=False)
    finding = ranks.probe(reversed_heads, "all-to-all", torch.bfloat16, [3, 3], 4, advice="")
    assert finding.status == "failed" and "rows to heads" in finding.detail


def test_a_rank_that_hangs_is_given_up_on():
    ranks = machine.Ranks(1, "cpu", 0.1, default_settings=False)
    finding = ranks.probe(lambda *_: threading.Event().wait(60), "stuck", advice="")
    assert (finding.status, finding.detail) == ("failed", "no answer in 0.1 s")


def test_a_broken_extension_is_reported():
    program = "import sys; sys.modules['vllm_ascend_vit._C'] = None; from vllm_ascend_vit.cli import main; main()"
    ran = subprocess.run([sys.executable, "-c", program, "doctor", "--json"], capture_output=True, text=True)
    report = read(ran.returncode, ran.stdout)
    assert report.having("failed") == {"libraries"}
    assert "pip install" in report.findings["libraries"]["advice"]


@pytest.mark.parametrize(
    ("changed", "problems"),
    [
        ({}, {}),
        ({"vllm": "0.23.0+empty", "vllm-ascend": "0.23.0rc1", "torch-npu": "2.10.0.post4"}, {}),
        ({"vllm": "0.30.1"}, {}),
        ({"vllm": "0.37.0rc1"}, {"vllm": "warning"}),
        ({"vllm": "0.22.1"}, {"vllm": "warning"}),
        ({"torch": "2.9.1"}, {"torch": "failed"}),
        ({"transformers": None}, {"transformers": "failed"}),
        ({"torch-npu": "2.13.0"}, {"torch-npu": "warning"}),
    ],
)
def test_versions_are_judged(monkeypatch, changed, problems):
    monkeypatch.setattr(installation, "_version_of", ({"torch": "2.10.0+cpu", "transformers": "5.5.4"} | changed).get)
    assert {one.name: one.status for one in installation.versions() if one.status != "ok"} == problems


def test_a_misspelt_setting_is_a_warning(set_settings):
    set_settings(PALN="auto")
    finding = installation.configuration()
    assert finding.status == "warning"
    assert "did you mean VLLM_ASCEND_VIT_PLAN?" in finding.advice


def test_a_plugin_that_vllm_will_skip_is_a_warning(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "ascend")
    assert installation.plugin().status == "warning"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("PROFILE=/data/team x", "PROFILE=<folder>/team x"),
        ("no file '~/cards/910b.json'", "no file '<folder>/910b.json'"),
        ("GET https://bob:pw@mirror.example/x failed", "GET <url> failed"),
        ("closed by peer [192.0.2.7]:4711 or [2001:db8::1]:1", "closed by peer [<address>]:4711 or <address>:1"),
        ("cannot write torchinductor_alice", "cannot write torchinductor_<user>"),
        ("Q/K is off by 0.31 on rank 1", "Q/K is off by 0.31 on rank 1"),
    ],
)
def test_private_details_are_removed(monkeypatch, text, shown):
    monkeypatch.setenv("USER", "alice")
    assert anonymous(text) == shown
