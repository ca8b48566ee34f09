"""Stock Triton compiles every kernel to a Hopper binary, once."""

import re
from dataclasses import replace

import pytest
import torch
from triton.backends.compiler import GPUTarget

from tests.ascend.cases import TRITON_CASES
from tests.ascend.compilers import compile_launch, launch_of
from vllm_ascend_vit.devices.gpu import LAUNCHER


def compile_for_hopper(case):
    return compile_launch(launch_of(case, torch.bfloat16, LAUNCHER.tile_elements), GPUTarget("cuda", 90, 32))


@pytest.mark.parametrize("case", TRITON_CASES.values(), ids=TRITON_CASES)
def test_kernel_compiles(case):
    assert compile_for_hopper(case).asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["rotary-large", "norm-large", "mrope-qwen3"])
def test_stores_are_vectorised(name):
    stores = set(re.findall(r"st\.global\S*", compile_for_hopper(TRITON_CASES[name]).asm["ptx"]))
    assert stores
    assert stores <= {"st.global.v2.b32", "st.global.v4.b32"}


@pytest.mark.parametrize(
    ("name", "rows"), [("rotary-large", "patches"), ("norm-large", "patches"), ("mrope-qwen3", "tokens")]
)
def test_one_compilation_serves_every_length(name, rows):
    kernels = [compile_for_hopper(replace(TRITON_CASES[name], **{rows: count})) for count in (1, 2, 11, 16, 64)]
    assert len({kernel.hash for kernel in kernels}) == 1
