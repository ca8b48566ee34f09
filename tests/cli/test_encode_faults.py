"""`encode` as real processes: signalled, and under torchrun as two machines on loopback."""

import contextlib
import multiprocessing
import os
import resource
import runpy
import shutil
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import wait

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed import run as torchrun

from tests.support.faults import FAULTS, STATED_SECONDS, assert_all_end, fail_in_mid_batch, wait_until
from tests.support.files import read_media
from tests.support.tables import READER
from tests.support.towers import relative_error, stock_embeddings
from tests.support.videos import moving_pictures
from vllm_ascend_vit.encoding.file import replacing
from vllm_ascend_vit.encoding.job import encode_files
from vllm_ascend_vit.hosts.transformers.processors import load_processors
from vllm_ascend_vit.tools.ranks import PRELOADED, Rank, RankPool

OPTIONS = ["--model", str(READER), "--out", "out.safetensors", "--device", "cpu", "--dtype", "float32"]
START_SECONDS = 180


def with_pictures(folder, count=8):
    (folder / "in").mkdir(parents=True)
    for index, picture in enumerate(moving_pictures(count)):
        picture.save(folder / "in" / f"{index}.png")
    return folder


def test_a_full_disk_names_the_file_and_spares_an_earlier_result(groups, tmp_path):
    def encode(group, picture, out):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # a write past it fails, as on a full disk
        try:
            with pytest.raises(OSError) as raised, replacing(out) as draft:
                encode_files(Rank(0, 1, torch.device("cpu"), group), [picture], str(READER), torch.float32, draft)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return str(raised.value)

    (out := tmp_path / "out.safetensors").write_text("earlier")
    picture = str(with_pictures(tmp_path, 1) / "in" / "0.png")
    assert groups.run(1, encode, picture, out) == [f"cannot write {out.resolve()}: File too large"]
    assert [path.read_text() for path in outputs(tmp_path)] == ["earlier"]


def outputs(folder):
    return list(folder.glob("out.*"))


@pytest.mark.parametrize(
    ("number", "moment", "code"),
    [(signal.SIGINT, "starting", 130), (signal.SIGINT, "writing", 130), (signal.SIGTERM, "writing", 143)],
)
def test_a_signal_leaves_no_process_and_no_file(number, moment, code, tmp_path):
    next(moving_pictures(1, (512, 512))).save(tmp_path / "a.png")
    (tmp_path / "in").mkdir()
    for index in range(2000):
        os.link(tmp_path / "a.png", tmp_path / "in" / f"{index}.png")
    command = [sys.executable, "-m", "vllm_ascend_vit", "encode", "in", "--ranks", "2", *OPTIONS]
    process = psutil.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )
    moments = {
        "starting": lambda: any(child.memory_info().rss > 100e6 for child in process.children()[1:]),
        "writing": lambda: any(path.stat().st_size for path in outputs(tmp_path)),
    }
    try:
        wait_until(moments[moment], START_SECONDS, moment)
        family = [process, *process.children(recursive=True)]
        # A terminal signals the whole group; `kill` signals one process.
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        assert process.wait(STATED_SECONDS) == code
        assert_all_end(family, STATED_SECONDS if moment == "writing" else START_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.stderr.read().strip() == ""
    assert outputs(tmp_path) == []


def node(index, listener, folder, fault, variables, fresh):
    """torchrun itself. Unless `fresh`, it forks its rank, which saves importing torch and transformers again."""
    os.chdir(folder)
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", VLLM_ASCEND_VIT_PLAN="shared")
    torch.set_num_threads(1)
    for descriptor in (1, 2):
        os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    host, port = listener.getsockname()
    if index == 0:  # torchrun shares this store, and would otherwise open one on every interface
        options = {"multi_tenant": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
        node.store = dist.TCPStore(host, port, is_master=True, **options)
    if fault:
        fail_in_mid_batch(fault)
    program = ["-m", "vllm_ascend_vit"] if fresh else ["--start-method=fork", "--run-path", __file__]
    machines = ["--nnodes=2", f"--node-rank={index}", f"--master-addr={host}", f"--master-port={port}"]
    torchrun.main([*machines, f"--local-addr={host}", *program, "encode", "in", *OPTIONS])


@pytest.fixture
def folders(tmp_path):
    """Each machine's own disk."""
    return [with_pictures(tmp_path / name) for name in ("first", "second")]


def run_nodes(folders, *, faults=(None, None), second_variables=None, fresh=False):
    """Each node's exit code and log. Once one has ended, the other has only the stated time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    small_batches = {"VLLM_ASCEND_VIT_PATCH_BUDGET": "24"}
    variables = [small_batches, small_batches | (second_variables or {})]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        nodes = [
            context.Process(target=node, args=(index, listener, folders[index], faults[index], variables[index], fresh))
            for index in range(2)
        ]
        for one in nodes:
            one.start()
    try:
        assert wait([one.sentinel for one in nodes], START_SECONDS)
        wait_until(lambda: not any(one.is_alive() for one in nodes), STATED_SECONDS, "the other node")
    finally:
        for one in nodes:
            one.terminate()
            one.join()
    return [one.exitcode for one in nodes], [(folder / "log").read_text() for folder in folders]


def test_two_nodes_write_one_right_file(folders):
    codes, logs = run_nodes(folders, fresh=True)
    assert codes == [0, 0], logs
    assert ["Wrote out.safetensors: 8 files" in log for log in logs] == [True, False]
    assert outputs(folders[1]) == []
    for name, tensor in load_file(folders[0] / "out.safetensors").items():
        pixels, grid = read_media(folders[0] / name, load_processors(READER))
        assert relative_error(tensor, stock_embeddings(READER, grid.tolist(), pixels=pixels)) < 1e-5


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failing_rank_ends_the_other_node(fault, folders):
    codes, logs = run_nodes(folders, faults=(None, fault))
    assert all(codes), logs
    assert "error: rank 0 lost its link to another rank" in logs[0]
    assert ("error: rank 1 raised MemoryError: in mid-batch" if fault == "raising" else "SIGKILL") in logs[1]
    assert outputs(folders[0]) == []


def test_a_node_that_lacks_the_files_ends_the_other(folders):
    shutil.rmtree(folders[1] / "in")
    codes, logs = run_nodes(folders)
    assert all(codes), logs
    assert "error: in: no such file or folder" in logs[1]
    assert outputs(folders[0]) == []


@pytest.mark.parametrize(
    ("change", "variables", "difference"),
    [
        (lambda files: (files / "7.png").unlink(), {}, "the number of files: rank 0 has 8, but rank 1 has 7"),
        (lambda files: (files / "7.png").rename(files / "8.png"), {}, "file 8: rank 0 has 'in/7.png'"),
        (lambda files: shutil.copy(files / "0.png", files / "7.png"), {}, "the checksum of in/7.png"),
        (lambda files: None, {"VLLM_ASCEND_VIT_PATCH_BUDGET": "48"}, "the patch budget"),
    ],
    ids=["fewer files", "another name", "other contents", "another setting"],
)
def test_nodes_that_differ_both_say_how(change, variables, difference, folders):
    change(folders[1] / "in")
    codes, logs = run_nodes(folders, second_variables=variables)
    assert all(codes), logs
    assert all(f"error: the ranks differ in {difference}" in log for log in logs), logs
    assert outputs(folders[0]) == []


def test_ranks_with_different_weights_say_so(tmp_path):
    weights = load_file(READER / "model.safetensors")
    weights["model.visual.merger.linear_fc2.weight"][0, 0] += 1
    tuned = shutil.copytree(READER, tmp_path / "tuned")
    save_file(weights, tuned / "model.safetensors")
    names = [str(with_pictures(tmp_path, 1) / "in/0.png")]
    with pytest.raises(ValueError, match="differ in the checksum of the weights"), RankPool(2, "cpu") as pool:
        pool.run(lambda rank: encode_files(rank, names, str([READER, tuned][rank.index]), torch.float32, None))


if __name__ == "__main__":  # the program of a forked rank
    runpy.run_module("vllm_ascend_vit", run_name="__main__")
