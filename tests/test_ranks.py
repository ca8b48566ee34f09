"""A rank that fails in mid-batch ends the others, and none outlives its parent or listens beyond loopback."""

import ipaddress
import multiprocessing
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.support.faults import FAULTS, STATED_SECONDS, assert_all_end, fail_in_mid_batch
from tests.support.tables import READER
from vllm_ascend_vit import VisionTower
from vllm_ascend_vit.tools.ranks import PRELOADED, RankError, RankPool


def encode_forever(group, fault):
    os.environ["VLLM_ASCEND_VIT_PLAN"] = "shared"
    tower = VisionTower.from_pretrained(READER, torch.float32, group=group)
    if dist.get_rank(group) == 1:
        fail_in_mid_batch(fault)
    while True:
        tower(torch.zeros(64, 1536), [(1, 8, 8)])


@pytest.mark.parametrize(
    ("fault", "message"),
    [("killed", "rank 1 died with exit code -9"), ("raising", "rank 1 raised MemoryError: in mid-batch")],
)
def test_a_failing_rank_ends_the_pool(fault, message):
    with pytest.raises(RankError, match=message), RankPool(3, "cpu") as pool:
        pool.run(lambda rank: encode_forever(rank.group, fault))
    assert not any(process.is_alive() for process in pool.processes)


def test_ranks_listen_on_loopback_only(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with RankPool(2, "cpu") as pool:
        assert pool.run(lambda rank: os.environ["GLOO_SOCKET_IFNAME"]) == ["lo", "lo"]
        ranks = [psutil.Process(process.pid) for process in pool.processes]
        sockets = [socket for process in (*ranks, ranks[0].parent()) for socket in process.net_connections()]
    assert sum(socket.status == psutil.CONN_LISTEN for socket in sockets) >= 2
    assert all(ipaddress.ip_address(socket.laddr.ip).is_loopback for socket in sockets)


def test_reports_arrive_in_order_before_the_result():
    def count(rank):
        for number in range(3):
            rank.report((rank.index, number))
        return rank.index

    heard = []
    with RankPool(2, "cpu", heard.append) as pool:
        assert pool.run(count) == [0, 1]
    assert sorted(heard, key=lambda news: news[0]) == [(rank, number) for rank in range(2) for number in range(3)]


def users_program(index, folder, fault, timeout, lingers):
    """A library user's own process group, with nothing of ours watching over it."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=index, world_size=3)
    try:
        encode_forever(dist.new_group(timeout=timeout), fault)
    except Exception as error:
        (folder / str(index)).write_text(f"{type(error).__name__}: {error}")
        if lingers and index == 1:
            multiprocessing.parent_process().join()
        raise SystemExit(1) from None


@pytest.mark.parametrize(
    ("fault", "timeout", "lingers"),
    [*((fault, timedelta(minutes=30), False) for fault in FAULTS), ("raising", timedelta(seconds=5), True)],
    ids=[*FAULTS, "raising, caught and still alive"],
)
def test_a_failing_rank_in_a_users_own_group_makes_the_others_raise(fault, timeout, lingers, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    ranks = [
        context.Process(target=users_program, args=(index, tmp_path, fault, timeout, lingers)) for index in range(3)
    ]
    try:
        for rank in ranks:
            rank.start()
        others = [psutil.Process(ranks[index].pid) for index in (0, 2)]
        ranks[0 if lingers else 1].join(120)
        assert_all_end(others, STATED_SECONDS)
        assert ranks[1].is_alive() == lingers
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
    errors = [(tmp_path / str(index)).read_text() for index in (0, 2)]
    assert all(error.startswith("RuntimeError") for error in errors)
    assert any("Timed out" in error for error in errors) == lingers


def test_ranks_import_the_installed_package_from_inside_an_unbuilt_checkout(tmp_path):
    (tmp_path / "vllm_ascend_vit").mkdir()
    (tmp_path / "vllm_ascend_vit" / "__init__.py").touch()
    command = Path(sys.executable).with_name("vllm-ascend-vit")
    ran = subprocess.run([command, "doctor", "--ranks", "2"], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
