"""The trained test model, served in bfloat16 on two ranks with the plugin, reads its pictures."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tables
from tests.support.environments import PYTHONS, ROOT, serve_on


@pytest.mark.parametrize("version", PYTHONS)
def test_concurrent_requests_each_get_their_own_answer(version):
    examples = tables.held_out(48)
    with (
        serve_on(version, tables.READER, tp=2, env={"VLLM_ASCEND_VIT_PLAN": "shared"}) as server,
        ThreadPoolExecutor(8) as clients,
    ):
        answers = list(clients.map(lambda example: server.ask(example.picture, example.question), examples))
        assert "our tower (2 rank" in server.log
    assert answers == [example.answer for example in examples]


def test_the_demo_prints_the_answer_and_both_ranks():
    demo = subprocess.run([sys.executable, "-m", "examples.demo"], cwd=ROOT, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    assert "Question: row 2 column 2?\nAnswer:   71\n" in demo.stdout
    for rank in (0, 1):
        assert f"rank {rank} of 2 ran 32 of 64 patches (32 shared, 0 whole)" in demo.stdout
