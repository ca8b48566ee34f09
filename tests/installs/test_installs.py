"""Each way to install works in an environment that held only torch, and leaves that torch as it was."""

import json
import os
import shutil
import subprocess

import pytest
import torch

from tests.support.environments import ROOT
from tests.support.files import read_media
from tests.support.tables import READER, held_out
from tests.support.towers import relative_error, stock_embeddings
from tests.support.videos import moving_pictures, write_video
from vllm_ascend_vit.encoding.file import EmbeddingsFile
from vllm_ascend_vit.hosts.transformers.processors import load_processors

UV = ROOT / ".tools/bin/uv"
OLDEST_TORCH, NEWEST_TORCH = "2.10.0", "2.16.0"
PYTHON_FOR = {OLDEST_TORCH: "3.11", NEWEST_TORCH: "3.15"}
MEDIA = ["table.png", "clip.mp4"]


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VIRTUAL_ENV"))}
    ran = subprocess.run(
        list(map(str, command)), cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=1800
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder outside the checkout, with a model and files to encode."""
    folder = tmp_path_factory.mktemp("home")
    shutil.copytree(READER, folder / "model")
    held_out(1)[0].picture.save(folder / MEDIA[0])
    write_video(folder / MEDIA[1], moving_pictures(30))
    yield folder
    shutil.rmtree(folder)  # gigabytes, unless uv can link to its cache


@pytest.fixture(scope="module")
def repository(home):
    """The checkout's files as they are now, committed, with nothing built."""
    folder = home / "repository"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy the checkout"]):
        run(*git, *arguments, cwd=folder)
    return folder


def build(kind, repository):
    run(UV, "build", f"--{kind}", "--out-dir", repository.parent / kind, cwd=repository)
    (built,) = (repository.parent / kind).glob("vllm_ascend_vit-*")
    return built


@pytest.fixture(scope="module")
def wheel(repository):
    return [build("wheel", repository)]


@pytest.fixture(scope="module")
def sdist(repository):
    """Compiled against the torch that is there, which saves a user of the CPU build from downloading another."""
    return ["--no-build-isolation", build("sdist", repository)]


@pytest.fixture(scope="module")
def git(repository):
    return [f"git+{repository.as_uri()}"]


@pytest.mark.parametrize(
    ("source", "torch_version"),
    [("wheel", OLDEST_TORCH), ("wheel", NEWEST_TORCH), ("sdist", OLDEST_TORCH), ("git", NEWEST_TORCH)],
)
def test_encode_and_doctor_run_in_a_clean_environment(source, torch_version, home, request):
    environment = home / f"torch-{torch_version}"
    pip = [UV, "pip", "install", "--python", environment]
    run(UV, "venv", "--clear", "--python", PYTHON_FOR[torch_version], environment, cwd=home)
    run(*pip, f"torch=={torch_version}", *["setuptools>=77"] * (source == "sdist"), cwd=home)
    before = set(run(UV, "pip", "freeze", "--python", environment, cwd=home).splitlines())

    run(*pip, *request.getfixturevalue(source), cwd=home)
    after = set(run(UV, "pip", "freeze", "--python", environment, cwd=home).splitlines())
    assert before < after
    assert not [line for line in after if line.startswith(("torchvision", "vllm=="))]

    def command(*arguments):
        # Bytecode is kept outside the environment, so that each torch is compiled once.
        output = run(
            environment / "bin/vllm-ascend-vit",
            *(*arguments, "--model", "model", "--device", "cpu", "--dtype", "float32", "--json"),
            cwd=home,
            PYTHONPYCACHEPREFIX=str(home / "bytecode"),
        )
        return json.loads(output)

    out = home / f"{source}-{torch_version}.safetensors"
    assert command("encode", *MEDIA, "--ranks", 2, "--out", out)["files"] == 2
    for name in MEDIA:
        pixels, grid = read_media(home / name, load_processors(READER))
        wanted = stock_embeddings(READER, grid.tolist(), torch.float32, pixels)
        assert relative_error(EmbeddingsFile(out)[name].embeddings, wanted) < 1e-5

    report = command("doctor")
    assert report["ok"]
    kernels = [trial for finding in report["kernels"] for trial in finding["candidates"] if "cpp" in trial["name"]]
    assert kernels
    assert not [trial for trial in kernels if trial["failure"]]
