"""Run the IR that triton-ascend lowers a kernel to on the CPU, through upstream MLIR."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from tests.ascend.compilers import lower_for_ascend
from vllm_ascend_vit.devices.triton.launcher import Launcher

TO_LLVM = [
    "--convert-elementwise-to-linalg",
    "--one-shot-bufferize",
    "--convert-linalg-to-loops",
    "--expand-strided-metadata",
    "--lower-affine",
    "--arith-expand=include-bf16=true",
    "--convert-scf-to-cf",
    "--finalize-memref-to-llvm",
    "--convert-math-to-llvm",
    "--convert-arith-to-llvm",
    "--convert-func-to-llvm",
    "--convert-cf-to-llvm",
    "--reconcile-unrealized-casts",
]


def _pipe(text, *command):
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


@cache
def _build(ir):
    text = re.sub(r'#hacc\.target<("\w+")>', r"\1", ir)  # the one attribute that upstream can't parse
    text = _pipe(text, "mlir-opt", *TO_LLVM)
    text = _pipe(text, "mlir-translate", "--mlir-to-llvmir")
    text = _pipe(text, "llc", "-O1", "-relocation-model=pic")
    with tempfile.TemporaryDirectory() as folder:
        library, runtime = Path(folder, "kernel.so"), Path(__file__).with_name("memref_copy.c")
        _pipe(text, "cc", "-shared", "-fPIC", runtime, "-x", "assembler", "-", "-o", library)
        return ctypes.CDLL(str(library))


def _to_c(value):
    if torch.is_tensor(value):  # a memref: allocation, start, offset, size, stride
        return [ctypes.c_void_p(value.data_ptr())] * 2 + [ctypes.c_int64(n) for n in (0, value.numel(), 1)]
    return [ctypes.c_float(value) if isinstance(value, float) else ctypes.c_int64(value)]


class LoweredLauncher(Launcher):
    def launch(self, kernel, tasks, **arguments):
        function = getattr(_build(lower_for_ascend((kernel, arguments))), kernel.__name__)
        lock = workspace = torch.zeros(1, dtype=torch.int8)
        values = [lock, workspace, *(arguments[p.name] for p in kernel.params if not p.is_constexpr)]
        c_values = [c_value for value in values if value is not None for c_value in _to_c(value)]
        programs = min(tasks, self.programs)
        for program in range(programs):
            function(*c_values, programs, 1, 1, program, 0, 0)
