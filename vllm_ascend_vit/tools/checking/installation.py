"""What can be checked without a device: versions, settings, and whether our code loads."""

import os
import platform
import re
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import PackageNotFoundError, entry_points, version

from vllm_ascend_vit import __version__
from vllm_ascend_vit.hosts.vllm.probes import untested
from vllm_ascend_vit.planning.profile import load_profile
from vllm_ascend_vit.settings import PREFIX, VARIABLES, misspellings, settings
from vllm_ascend_vit.tools.checking.findings import Finding, failure
from vllm_ascend_vit.tools.checking.privacy import anonymous

OLDEST = {"torch": (2, 10), "transformers": (5, 0)}
OPTIONAL = ("vllm", "vllm-ascend", "torch-npu", "triton", "triton-ascend", "torchvision")
# Each is built for one release of the other, and takes its number.
PAIRED_WITH = {"vllm-ascend": "vllm", "torch-npu": "torch"}
PLUGIN = "vllm_ascend_vit"
REINSTALL = "In a checkout, run `pip install --no-build-isolation --force-reinstall --no-deps .` in this environment."


def versions() -> Iterator[Finding]:
    yield Finding("vllm-ascend-vit", __version__)
    libc = " ".join(platform.libc_ver())
    yield Finding("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}, {libc}")
    installed = {name: _version_of(name) for name in (*OLDEST, *OPTIONAL)}
    for name in installed:
        yield _judge(name, installed)


def _version_of(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _release(number: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", number or "")[:2]))


def _judge(name: str, installed: dict[str, str | None]) -> Finding:
    number = installed[name]
    detail = number or "not installed"
    if name in OLDEST and _release(number) < OLDEST[name]:
        return Finding(name, detail, "failed", "Install {} {}.{} or later.".format(name, *OLDEST[name]))
    if number and name == "vllm" and (caution := untested(number)):
        return Finding(name, detail, "warning", f"{caution}.")
    if number and (other := PAIRED_WITH.get(name)) and _release(number) != _release(installed[other]):
        advice = f"{other} is {installed[other] or 'not installed'}. Install the same release of both."
        return Finding(name, detail, "warning", advice)
    return Finding(name, detail)


def configuration() -> Finding:
    try:
        given = settings()
        if given.profile:
            load_profile(given.profile)
    except (ValueError, OSError) as error:
        return failure("settings", error, "Correct or unset it. The other checks ran with the default settings.")
    detail = anonymous(" ".join(f"{name}={os.environ[name]}" for name in VARIABLES if os.getenv(name))) or "defaults"
    if messages := misspellings():
        return Finding("settings", detail, "warning", " ".join(messages))
    if not given.enable:
        return Finding("settings", detail, "warning", f"vLLM runs its stock tower until {PREFIX}ENABLE is unset.")
    return Finding("settings", detail)


def plugin() -> Finding:
    if PLUGIN not in entry_points(group="vllm.general_plugins").names:
        return failure("vLLM plugin", "its entry point is not installed", REINSTALL)
    if PLUGIN not in os.getenv("VLLM_PLUGINS", PLUGIN).split(","):
        return Finding("vLLM plugin", "VLLM_PLUGINS leaves it out", "warning", f"Add {PLUGIN} to it, or unset it.")
    return Finding("vLLM plugin", "registered")


def libraries() -> Finding:
    """Nothing can run on a device unless this passes."""
    advice = {
        "torch": "Make `python -c 'import torch'` work first. A device's toolkit may need its set_env.sh sourced.",
        "vllm_ascend_vit._C": f"The C++ extension is missing or was built elsewhere. {REINSTALL}",
        "vllm_ascend_vit.tools.ranks": f"A dependency is missing or broken: see `pip check`. {REINSTALL}",
    }
    for module in advice:
        try:
            import_module(module)
        except Exception as error:  # a broken library can raise anything
            return failure("libraries", f"{module} does not load: {error}", advice[module])
    return Finding("libraries", "torch and the C++ extension load")
