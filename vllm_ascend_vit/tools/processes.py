"""Run a command so that neither it nor its children outlive the caller."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil


@contextlib.contextmanager
def supervised(command: Sequence[object], log_file: Path, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` with its output in `log_file`. It and all its children end on the way out."""
    with log_file.open("wb") as log:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=_stop_with_parent,
            **options,
        )
    try:
        yield process
    finally:
        stop(process)


def _stop_with_parent() -> None:
    """A caller that is killed never reaches `stop`, so ask Linux to signal the server when the caller is gone."""
    pr_set_pdeathsig = 1
    ctypes.CDLL(None).prctl(pr_set_pdeathsig, signal.SIGTERM)


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ask the process to end, then its group, and kill what is left.

    multiprocessing's resource tracker ignores SIGTERM, and frees the group's shared memory once the others are gone.
    """
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        _signal_group(process.pid, signal.SIGTERM)
        deadline = time.monotonic() + 5
        while _group_is_alive(process.pid) and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        _signal_group(process.pid, signal.SIGKILL)
        process.wait()


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, number)


def _group_is_alive(group: int) -> bool:
    """Zombies don't count: in a container, nothing may reap them."""
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False
