"""Make a real rank fail between two exchanges, and wait for processes to end."""

import contextlib
import os
import signal
import time

import psutil

from vllm_ascend_vit.tower.attention import PassAttention

STATED_SECONDS = 15  # as docs/encode.md promises
FAULTS = ("killed", "raising")


def fail_in_mid_batch(fault, after_blocks=5):
    """This process will fail once it has run that many blocks, which is not a whole number of the reader's batches."""
    attend, blocks = PassAttention.run, iter(range(after_blocks))

    def attend_or_fail(attention):
        if next(blocks, None) is not None:
            return attend(attention)
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise MemoryError("in mid-batch")

    PassAttention.run = attend_or_fail


def wait_until(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def assert_all_end(processes, seconds=STATED_SECONDS):
    try:
        wait_until(lambda: all(map(has_ended, processes)), seconds, f"{processes} to end")
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
