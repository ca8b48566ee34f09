"""Importing vLLM is half of a test server's cost. So one process imports it, and the servers are forked from that."""

import json
import os
import runpy
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module

import psutil

# Nothing reads these while vLLM is imported. Servers that differ in any other variable have different parents.
READ_LATER = ("VLLM_ASCEND_VIT_", "VLLM_SERVER_DEV_MODE", "PYTEST_CURRENT_TEST", "HOST_CHANGES")
_asking = threading.Lock()


@contextmanager
def forked(command, log_file, env):
    """In place of `supervised`, for `python -m MODULE ...`."""
    from vllm_ascend_vit.tools.processes import stop  # not in the parent, which must hold nothing of ours

    python, _, *arguments = map(str, command)
    with _asking:
        parent = _parent(python, frozenset(item for item in env.items() if not item[0].startswith(READ_LATER)))
        print(json.dumps([arguments, str(log_file), env]), file=parent.stdin, flush=True)
        server = _Server(int(parent.stdout.readline()))
    try:
        yield server
    finally:
        stop(server)


@cache
def _parent(python, env):
    """It ends when this process does, at the end of its input."""
    return subprocess.Popen(
        [python, "-m", __name__], env=dict(env), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


class _Server(psutil.Process):
    """As much of a `Popen` as there can be for another process's child."""

    returncode = "unknown"

    def poll(self):
        return None if self.is_running() else self.returncode

    def terminate(self):
        with suppress(psutil.NoSuchProcess):
            super().terminate()

    def wait(self, timeout=None):
        psutil.wait_procs([psutil.Process(self.pid)] if self.is_running() else [], timeout)


def _fork_on_request():
    """Returns in each child."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import_module("vllm.entrypoints.cli.serve")
    # Or each new architecture would be inspected in another process, which imports vLLM again.
    import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda function: function()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    children = []
    for request in sys.stdin:
        if not (pid := os.fork()):
            replies.close()
            return json.loads(request)
        children.append(_Server(pid))
        print(pid, file=replies, flush=True)
    for child in children:  # the tests may have been killed
        child.terminate()
    sys.exit()


if __name__ == "__main__":
    sys.argv, log_file, env = _fork_on_request()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    for stream in (1, 2):
        os.dup2(os.open(log_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    os.environ.update(env)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
