"""Start a real `vllm serve` on loopback, and talk to it."""

import contextlib
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from subprocess import Popen
from typing import Any

import httpx

from vllm_ascend_vit import PREFIX
from vllm_ascend_vit.tools.chat import MODEL_NAME, Part, chat_request
from vllm_ascend_vit.tools.processes import supervised

STOCK = {f"{PREFIX}ENABLE": "0"}
HOST = "127.0.0.1"

Environment = dict[str, str]


class ServerError(RuntimeError):
    """The server did not start, died or refused a request. The message ends with its log."""


class Server:
    """A running server. `serve` or `launch` makes one."""

    def __init__(self, process: Popen[bytes], client: httpx.Client, log_file: Path) -> None:
        self._process, self._client, self._log_file = process, client, log_file

    @property
    def url(self) -> str:
        return str(self._client.base_url).rstrip("/")

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def log(self) -> str:
        """All that the server and its workers have printed so far."""
        return self._log_file.read_text(errors="replace")

    def post(self, path: str, **body: Any) -> Any:
        try:
            response = self._client.post(path, json=body)
        except httpx.TransportError as error:
            raise self._error(f"POST {path} failed: {error!r}") from error
        if response.is_error:
            raise self._error(f"POST {path} returned {response.status_code}: {response.text}")
        return response.json() if response.content else None

    def chat(self, *parts: Part, **options: Any) -> Any:
        return self.post("/v1/chat/completions", **chat_request(*parts, **options))

    def ask(self, *parts: Part, **options: Any) -> str:
        """The text of `chat`'s reply."""
        return self.chat(*parts, **options)["choices"][0]["message"]["content"]

    def wait_until_ready(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            if self._process.poll() is not None:
                raise self._error(f"vllm serve exited with status {self._process.returncode} before it was ready")
            with contextlib.suppress(httpx.TransportError):
                if self._client.get("/health", timeout=2).is_success:
                    return
            time.sleep(0.2)
        raise self._error(f"vllm serve was not ready after {timeout} s")

    def _error(self, reason: str) -> ServerError:
        # A worker's traceback is followed by the engine's and the API server's, so the tail has to be long.
        return ServerError("\n".join([reason, "Its log ends:", *self.log.splitlines()[-250:]]))


@contextlib.contextmanager
def serve(
    model: str | Path,
    *,
    python: str | Path = sys.executable,
    tp: int = 1,
    compiled: bool = False,
    threads: int = 1,
    args: Sequence[object] = (),
    env: Environment | None = None,
    **options: Any,
) -> Iterator[Server]:
    """Serve a test checkpoint on `tp` CPU ranks of `threads` threads each, and stop on the way out.

    `args` and `env` come after the defaults, and so override them. Pass `env=STOCK` to turn the plugin off.
    """
    args, env = [*cpu_arguments(tp, compiled), *args], cpu_environment(python, threads) | (env or {})
    with (
        tempfile.NamedTemporaryFile(prefix="vllm-serve-", suffix=".log") as log,
        launch(model, python=python, args=args, env=env, log_file=Path(log.name), **options) as server,
    ):
        yield server


@contextlib.contextmanager
def launch(
    model: str | Path,
    *,
    python: str | Path,
    args: Sequence[object],
    env: Environment,
    log_file: Path,
    timeout: float = 600,
    start: Callable[..., contextlib.AbstractContextManager[Popen[bytes]]] = supervised,
) -> Iterator[Server]:
    """`serve` with vLLM's own defaults: only the address and the model's name are set. `env` is the whole of it."""
    port = _free_port()
    command = [python, "-m", "vllm.entrypoints.cli.main", "serve", model, *args]
    command += ["--served-model-name", MODEL_NAME, "--host", HOST, "--port", port]
    env = env | {"PATH": f"{Path(python).parent}{os.pathsep}{env['PATH']}", "PYTHONUNBUFFERED": "1"}
    env["PYTHONSAFEPATH"] = "1"  # or an unbuilt checkout in the current folder would hide the installed package
    with (
        httpx.Client(base_url=f"http://{HOST}:{port}", timeout=timeout, trust_env=False) as client,
        start(command, log_file, env=env) as process,
    ):
        server = Server(process, client, log_file)
        server.wait_until_ready(timeout)
        yield server


def cpu_arguments(tp: int, compiled: bool = False) -> list[object]:
    """What fits a server into a small machine."""
    arguments = ["--tensor-parallel-size", tp, "--max-model-len", 4096, "--max-num-seqs", 8]
    return [*arguments, "--kv-cache-memory-bytes", 2**30, *([] if compiled else ["--enforce-eager"])]


def cpu_environment(python: str | Path, threads: int = 1) -> Environment:
    """The caller's environment, less its settings for the plugin, plus what keeps a server local and quick to start."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name != "PYTHONDONTWRITEBYTECODE" and not name.startswith(PREFIX)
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
        "VLLM_CACHE_ROOT": inherited.get("VLLM_CACHE_ROOT", str(Path(python).parents[1] / "vllm-cache")),
    }


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]
