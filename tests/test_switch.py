"""What loading the plugin does to vLLM, each in a process of its own, when settings or the installation are wrong."""

import os
import subprocess
import sys

import pytest

from vllm_ascend_vit import hosts
from vllm_ascend_vit.hosts.vllm import probes

# It takes the place of vLLM, which is slow to import, where only the table of variables is needed.
BARE_VLLM = """
import sys, types
sys.modules["vllm"] = types.ModuleType("vllm")
envs = sys.modules["vllm.envs"] = types.ModuleType("vllm.envs")
envs.environment_variables = {}
"""
REGISTER = "from vllm_ascend_vit.hosts.vllm import register; register()\n"
BROKEN = {
    "pydantic": BARE_VLLM + "sys.modules['pydantic'] = None\n",
    "vLLM's registry": BARE_VLLM,
    "all of vLLM": "import sys; sys.modules['vllm'] = None\n",
}


def run(program, **variables):
    env = os.environ | {f"VLLM_ASCEND_VIT_{name}": value for name, value in variables.items()}
    return subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("spelling", ["0", " False", "f", "OFF", "no", "N"])
def test_off_it_imports_nothing_else_and_reads_no_other_setting(spelling):
    program = f"{BARE_VLLM}before = set(sys.modules)\n{REGISTER}print(*set(sys.modules) - before)"
    result = run(program, ENABLE=spelling, PLAN="sideways", PALN="x", PORTABLE_SAMPLING="1")
    assert result.stderr == "vllm-ascend-vit is off: VLLM_ASCEND_VIT_ENABLE is false\n"
    imported = {name for name in result.stdout.split() if name.partition(".")[0] not in sys.stdlib_module_names}
    assert imported - {"__mp_main__"} == {"vllm_ascend_vit", hosts.__name__, f"{hosts.__name__}.vllm"}


@pytest.mark.parametrize("broken", BROKEN)
def test_a_broken_installation_stops_only_a_server_that_needs_the_plugin(broken):
    program = BROKEN[broken] + REGISTER
    off, on, required = (run(program, ENABLE=value) for value in ("0", "1", "required"))
    assert (off.returncode, on.returncode, required.returncode) == (0, 0, 1)
    assert "vllm-ascend-vit is off: loading it raised" in on.stderr
    assert "the settings need vllm-ascend-vit, but loading it raised" in required.stderr


def test_portable_sampling_is_never_dropped_in_silence():
    assert "the settings need vllm-ascend-vit" in run(BARE_VLLM + REGISTER, PORTABLE_SAMPLING="1").stderr


@pytest.mark.parametrize("values", [{"ENABLE": "maybe"}, {"PLAN": "sideways"}])
def test_on_a_bad_value_is_an_error(values):
    result = run(BARE_VLLM + REGISTER, **values)
    assert result.returncode == 1
    assert "ValueError: VLLM_ASCEND_VIT_{}={}".format(*values, *values.values()) in result.stderr


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [
        ("0.23.0", True),
        ("0.30.0rc2+empty", True),
        ("0.36.9", True),
        ("0.22.1", False),
        ("0.37.0", False),
        ("dev", False),
    ],
)
def test_an_untested_release_is_named(version, is_tested):
    assert probes.untested(version) is None if is_tested else f"vLLM {version} is untested" in probes.untested(version)
