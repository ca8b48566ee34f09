"""Take our kernels through Triton's own JIT for a device that isn't here, stopping short of the launch."""

import os
import re
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
import triton
from triton.backends import backends
from triton.backends.compiler import GPUTarget

from tests.ascend.cases import Memory
from vllm_ascend_vit.devices.triton import triton_candidates
from vllm_ascend_vit.devices.triton.launcher import Launcher


@dataclass(frozen=True)
class Recorder(Launcher):
    launches: list = field(default_factory=list)

    def launch(self, kernel, tasks, **arguments):
        self.launches.append((kernel, arguments))


def launch_of(case, dtype, tile_elements):
    """The kernel and the arguments that our candidate would launch."""
    recorder = Recorder(tile_elements, programs=1)
    [candidate] = triton_candidates(case.op, recorder)
    candidate.run(*case.arguments(Memory(dtype, "cpu")))
    [launch] = recorder.launches
    return launch


@dataclass
class AbsentDriver:
    target: GPUTarget

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch  # the JIT keeps a cache for each device

    def get_current_stream(self, device):
        return 0


def compile_launch(launch, target):
    kernel, arguments = launch
    triton.runtime.driver.set_active(AbsentDriver(target))
    return kernel.warmup(grid=(1,), **arguments)


@contextmanager
def _placeholder_cann():
    import_module("torch_npu")  # now, while it has no CANN folder to inspect
    with tempfile.TemporaryDirectory() as folder:
        # Triton only hashes CANN's version file into its cache key.
        version = Path(folder, f"{os.uname().machine}-linux", "ascend_toolkit_install.info")
        version.parent.mkdir()
        version.write_text("absent")
        with patch.dict(os.environ, ASCEND_HOME_PATH=folder, TRITON_CACHE_DIR=folder):
            yield


def ascend_compiler_output(launch, chip):
    """Run Huawei's compiler. Its last step, which writes the device binary, needs CANN and so always fails."""
    with _placeholder_cann(), pytest.raises(Exception) as stopped:
        compile_launch(launch, GPUTarget("npu", chip, 0))
    return str(stopped.value)


def binary_key(launch):
    """What Triton's JIT files this launch's binary under. A key that it has not met costs a compilation."""
    interpreted, arguments = launch
    kernel = triton.runtime.JITFunction(interpreted.fn, **interpreted.rewriter.kwargs)
    keys = []

    def instead_of_compiling(key, **_):
        keys.append(key)
        return True

    hook = (triton.knobs.runtime, "jit_cache_hook") if hasattr(triton, "knobs") else (type(kernel), "cache_hook")
    with _placeholder_cann(), patch.object(*hook, instead_of_compiling):
        compile_launch((kernel, arguments), GPUTarget("npu", "Ascend910B1", 0))
    [key] = keys
    return interpreted.fn.__name__, key


def reached_last_step(output):
    return "Cannot find bisheng under" in output


def overflowed(output):
    return re.search("ub overflow", output, re.IGNORECASE) is not None


def lower_for_ascend(launch):
    """The linalg IR that triton-ascend hands to Huawei's compiler."""
    lowered = []

    def stop(ir, *_):
        lowered.append(str(ir))
        raise RuntimeError("lowered")

    def add_stages(self, stages, *options):
        all_stages(self, stages, *options)
        stages["npubin"] = stop

    backend = backends["ascend"].compiler
    all_stages = backend.add_stages
    with patch.object(backend, "add_stages", add_stages):
        output = ascend_compiler_output(launch, "Ascend910B1")
    assert lowered, output
    return lowered[0]
