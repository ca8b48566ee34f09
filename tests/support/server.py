"""Starts a real `vllm serve` on loopback and talks to it. Shared by the tests, the demo and the benchmarks."""

import base64
import contextlib
import ctypes
import io
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

import httpx
import numpy as np
import psutil

ROOT = Path(__file__).parents[2]
# The interpreters that `make test` sets up.
PYTHONS = {"0.23": ROOT / ".venv-vllm023/bin/python", "0.36": ROOT / ".venv/bin/python"}
if "TEST_VLLM" in os.environ:  # from `make test-version`
    PYTHONS = {os.environ["TEST_VLLM"]: ROOT / f".venv-vllm-{os.environ['TEST_VLLM']}/bin/python"}
STOCK = {"VLLM_ASCEND_VIT_ENABLE": "0"}
HOST = "127.0.0.1"
MODEL_NAME = "model"
SAMPLING_RATE = 16000


class ServerError(RuntimeError):
    """The server did not start, died or refused a request. The message ends with its log."""


class Server:
    """A running server. `serve` or `launch` makes one."""

    def __init__(self, process, client, log_file):
        self._process, self._client, self._log_file = process, client, log_file

    @property
    def url(self):
        return str(self._client.base_url).rstrip("/")

    @property
    def log(self):
        """All that the server and its workers have printed so far."""
        return self._log_file.read_text(errors="replace")

    def post(self, path, **body):
        try:
            response = self._client.post(path, json=body)
        except httpx.TransportError as error:
            raise self._error(f"POST {path} failed: {error!r}") from error
        if response.is_error:
            raise self._error(f"POST {path} returned {response.status_code}: {response.text}")
        return response.json() if response.content else None

    def chat(self, *parts, **options):
        """The reply to one greedy chat request.

        A part is a string, a PIL image, a list of them for a video, or an int16 array of sound at SAMPLING_RATE.
        """
        return self.post("/v1/chat/completions", **chat_request(*parts, **options))

    def ask(self, *parts, **options):
        """The text of `chat`'s reply."""
        return self.chat(*parts, **options)["choices"][0]["message"]["content"]

    def wait_until_ready(self, timeout):
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            if self._process.poll() is not None:
                raise self._error(f"vllm serve exited with status {self._process.returncode} before it was ready")
            with contextlib.suppress(httpx.TransportError):
                if self._client.get("/health", timeout=2).is_success:
                    return
            time.sleep(0.2)
        raise self._error(f"vllm serve was not ready after {timeout} s")

    def _error(self, reason):
        # A worker's traceback is followed by the engine's and the API server's, so the tail has to be long.
        return ServerError("\n".join([reason, "Its log ends:", *self.log.splitlines()[-250:]]))


@contextlib.contextmanager
def serve(model, *, python=sys.executable, tp=1, compiled=False, threads=1, args=(), env=None, timeout=600):
    """Serve a test checkpoint on `tp` CPU ranks of `threads` threads each, and stop on the way out.

    `args` and `env` come after the defaults, and so override them. Pass `env=STOCK` to turn the plugin off.
    """
    args, env = [*cpu_arguments(tp, compiled), *args], cpu_environment(python, threads) | (env or {})
    with (
        tempfile.NamedTemporaryFile(prefix="vllm-serve-", suffix=".log") as log,
        launch(model, python=python, args=args, env=env, log_file=Path(log.name), timeout=timeout) as server,
    ):
        yield server


@contextlib.contextmanager
def launch(model, *, python, args, env, log_file, timeout):
    """`serve` with vLLM's own defaults: only the address and the model's name are set. `env` is the whole of it."""
    port = _free_port()
    command = [python, "-m", "vllm.entrypoints.cli.main", "serve", model, *args]
    command += ["--served-model-name", MODEL_NAME, "--host", HOST, "--port", port]
    env = env | {"PATH": f"{Path(python).parent}{os.pathsep}{env['PATH']}", "PYTHONUNBUFFERED": "1"}
    env["PYTHONSAFEPATH"] = "1"  # or an unbuilt checkout in the current folder would hide the installed package
    with (
        httpx.Client(base_url=f"http://{HOST}:{port}", timeout=timeout, trust_env=False) as client,
        supervised(command, log_file, env=env) as process,
    ):
        server = Server(process, client, log_file)
        server.wait_until_ready(timeout)
        yield server


@contextlib.contextmanager
def supervised(command, log_file, **options):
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
        _stop(process)


def cpu_arguments(tp, compiled=False):
    """What fits a server into a small machine."""
    arguments = ["--tensor-parallel-size", tp, "--max-model-len", 4096, "--max-num-seqs", 8]
    return [*arguments, "--kv-cache-memory-bytes", 2**30, *([] if compiled else ["--enforce-eager"])]


def chat_request(*parts, **options):
    """The body that `Server.chat` posts, for callers that stream or time the request themselves."""
    message = {"role": "user", "content": [_content(part) for part in parts]}
    return {"model": MODEL_NAME, "messages": [message], "temperature": 0, "max_tokens": 8} | options


def _content(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, np.ndarray):
        return {"type": "input_audio", "input_audio": {"format": "wav", "data": _base64_wav(part)}}
    if isinstance(part, list):
        frames = ",".join(_base64(frame, "jpeg") for frame in part)
        return {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{frames}"}}
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{_base64(part, 'png')}"}}


def _base64(image, file_format):
    buffer = io.BytesIO()
    image.save(buffer, file_format)
    return base64.b64encode(buffer.getvalue()).decode()


def _base64_wav(samples):
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, samples.itemsize, SAMPLING_RATE, len(samples), "NONE", ""))
        file.writeframes(samples.tobytes())
    return base64.b64encode(buffer.getvalue()).decode()


def cpu_environment(python, threads=1):
    """The caller's environment, less its settings for the plugin, plus what keeps a server local and quick to start."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name != "PYTHONDONTWRITEBYTECODE" and not name.startswith("VLLM_ASCEND_VIT_")
    }
    return inherited | {
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": HOST,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": str(threads),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        # A forked worker need not import vLLM again, but would hang on the OpenMP threads of its parent.
        "VLLM_WORKER_MULTIPROC_METHOD": "fork" if threads == 1 else "spawn",
        # One for each environment: two versions of vLLM evict each other's entries.
        "VLLM_CACHE_ROOT": str(ROOT / "build" / "vllm-cache" / Path(python).parents[1].name),
    }


def _free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def _stop_with_parent():
    """A caller that is killed never reaches `_stop`, so ask Linux to signal the server when the caller is gone."""
    pr_set_pdeathsig = 1
    ctypes.CDLL(None).prctl(pr_set_pdeathsig, signal.SIGTERM)


def _stop(process):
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


def _signal_group(group, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, number)


def _group_is_alive(group):
    """Zombies don't count: in a container, nothing may reap them."""
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False
