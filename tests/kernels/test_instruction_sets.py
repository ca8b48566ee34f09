from pathlib import Path

import pytest

from tests.kernels.support import INSTRUCTION_SETS, assert_attention_is_refused, ops, refuses, using


def test_the_sets_are_those_that_linux_reports_and_the_best_is_in_use():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    needs = {"avx512_bf16": avx512 | {"avx512_bf16"}, "avx512": avx512, "avx2": {"avx2", "fma"}, "portable": set()}
    assert [name for name in needs if needs[name] <= flags] == INSTRUCTION_SETS
    assert ops.use_instruction_set(INSTRUCTION_SETS[0]) == INSTRUCTION_SETS[0]


def test_an_unknown_set_is_refused():
    with refuses(f"this CPU cannot run the instruction set 'amx'; it can run {', '.join(INSTRUCTION_SETS)}"):
        ops.use_instruction_set("amx")


@pytest.mark.parametrize("name", [name for name in INSTRUCTION_SETS if name != "avx512_bf16"])
def test_attention_is_refused_without_the_bf16_dot_product(name):
    with using(name):
        assert_attention_is_refused(name)
