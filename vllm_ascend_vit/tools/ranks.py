"""Start ranks on this machine, or join those that torchrun started, and run functions on all of them."""

import multiprocessing
import os
import signal
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from vllm_ascend_vit.devices import find_device

T = TypeVar("T")

COLLECTIVE_TIMEOUT = timedelta(minutes=10)
_EXIT_SECONDS = 5
# Imported once, by a process that touches no device and from which all ranks are forked.
PRELOADED = [__name__, "vllm_ascend_vit.hosts.transformers"]


Listener = Callable[[Any], object]


def _ignore(news: Any) -> None:
    pass


@dataclass(frozen=True)
class Rank:
    """What a function that runs on a rank is told about it."""

    index: int
    count: int
    device: torch.device
    group: ProcessGroup
    report: Listener = _ignore
    """Hands a value to the caller's `listener` while the function is still running."""


class RankError(RuntimeError):
    """A rank died, or raised something other than a complaint about its input."""


class RankPool:
    """One process a rank, in one process group on loopback. Use it in a `with`.

    The first rank to fail ends all of them at once, and no rank outlives the process that started it.
    """

    def __init__(self, count: int, device: str | None = None, listener: Listener = _ignore) -> None:
        kind = find_device(device)
        if not 1 <= count <= (kind.count() or count):
            raise ValueError(
                f"cannot start {count} ranks: this machine has {kind.count() or 'room for 1 or more'} {kind.type}"
            )
        self.count = count
        self._listener = listener
        self._cleanup = ExitStack()
        # Meeting in a file opens no port; torch's TCP store would listen on every interface.
        store = Path(self._cleanup.enter_context(TemporaryDirectory(prefix="vllm-ascend-vit-"))) / "store"
        context = multiprocessing.get_context("forkserver")
        _start_fork_server()
        self._pipes: list[Connection] = []
        self.processes = []
        for index in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(theirs, dict(os.environ), index, count, kind.type, store), daemon=True
            )
            process.start()
            theirs.close()
            for undo in (ours.close, process.join, process.kill):
                self._cleanup.callback(undo)
            self._pipes.append(ours)
            self.processes.append(process)

    def run(self, function: Callable[..., T], *arguments: Any, **options: Any) -> list[T]:
        """Each rank's `function(rank, *arguments, **options)`, in rank order."""
        try:
            return self._run(cloudpickle.dumps((function, arguments, options)))
        except BaseException:
            self.close()
            raise

    def _run(self, task: bytes) -> list[Any]:
        results: dict[int, Any] = {}
        index = 0
        try:
            for index in range(self.count):
                self._pipes[index].send_bytes(task)
            while len(results) < self.count:
                ready = wait([pipe for index, pipe in enumerate(self._pipes) if index not in results])
                # Read all that is ready first: a death explains the broken connections that its peers report.
                replies = {}
                for index, pipe in enumerate(self._pipes):
                    if pipe in ready:
                        replies[index] = cloudpickle.loads(pipe.recv_bytes())
                for sender, reply in replies.items():
                    if isinstance(reply, _News):
                        self._listener(reply.value)
                    else:
                        results[sender] = reply
                if any(isinstance(reply, _Failure) for reply in replies.values()):
                    break
        except (EOFError, ConnectionError):
            self.processes[index].join(1)
            raise RankError(f"rank {index} died with exit code {self.processes[index].exitcode}") from None
        for reply in results.values():
            if isinstance(reply, _Failure):
                raise reply.error from RankError(reply.trace)
        return [results[index] for index in range(self.count)]

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if error is None:  # let the ranks release what they hold
                for pipe in self._pipes:
                    pipe.close()
                for process in self.processes:
                    process.join(_EXIT_SECONDS)
        finally:
            self.close()


class Torchrun:
    """This process as one of torchrun's ranks. Use it in a `with`.

    A rank that fails must exit: that breaks its connections, which is how the other machines learn of it.
    """

    launched = staticmethod(dist.is_torchelastic_launched)

    def __init__(self, device: str | None = None, listener: Listener = _ignore) -> None:
        index, count, *local = (
            int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        )
        self.count = count
        self.rank = replace(_join(index, count, find_device(device).type, "env://", *local), report=listener)

    def run(self, function: Callable[..., T], *arguments: Any, **options: Any) -> list[T]:
        """This rank's `function(rank, *arguments, **options)` alone, once all ranks have finished it."""
        try:
            result = function(self.rank, *arguments, **options)
            dist.barrier(self.rank.group)
        except Exception as error:
            raise _Failure.of(error, self.rank.index).error from error
        return [result]

    def __enter__(self) -> "Torchrun":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:  # otherwise this could wait for a rank that is gone
            dist.destroy_process_group()


@dataclass
class _News:
    value: Any


@dataclass
class _Failure:
    error: Exception
    trace: str

    @classmethod
    def of(cls, error: Exception, index: int) -> "_Failure":
        """Rebuilt from the message, since a library's exceptions may not survive pickling."""
        for kind in (ValueError, OSError):
            if isinstance(error, kind):
                return cls(kind(str(error)), traceback.format_exc())
        # gloo's errors have no class of their own, but name its source files.
        lost = isinstance(error, dist.DistNetworkError) or "gloo/transport" in str(error)
        event = "lost its link to another rank" if lost else f"raised {type(error).__name__}"
        return cls(RankError(f"rank {index} {event}: {error}"), traceback.format_exc())


def _start_fork_server() -> None:
    forkserver.set_forkserver_preload(PRELOADED)
    with ExitStack() as undo:
        # It would import from the current folder first, such as an unbuilt checkout, instead of from our own path.
        undo.callback(os.environ.update, PYTHONPATH=os.environ.get("PYTHONPATH", ""))
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        undo.callback(os.chdir, Path.cwd())
        os.chdir(sysconfig.get_path("stdlib"))  # adds nothing to the path

        # It inherits a blocked Ctrl-C: while importing it would answer one with a traceback.
        resource_tracker.ensure_running()  # starting this one unblocks the signal
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        forkserver.ensure_running()


def _serve(
    pipe: Connection, environment: dict[str, str], index: int, count: int, device_type: str, store: Path
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and ends us
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.clear()  # the fork server has the environment of its first use
    os.environ.update(
        environment | dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"), "lo")
    )
    rank = None
    while True:
        try:
            task = pipe.recv_bytes()
        except EOFError:
            return
        try:
            rank = rank or replace(
                _join(index, count, device_type, store.as_uri(), index, count), report=partial(_send_news, pipe)
            )
            function, arguments, options = cloudpickle.loads(task)
            reply = cloudpickle.dumps(function(rank, *arguments, **options))
        except Exception as error:
            reply = cloudpickle.dumps(_Failure.of(error, index))
        pipe.send_bytes(reply)


def _send_news(pipe: Connection, value: Any) -> None:
    pipe.send_bytes(cloudpickle.dumps(_News(value)))


def _join(index: int, count: int, device_type: str, meeting: str, local_index: int, local_count: int) -> Rank:
    kind = find_device(device_type)
    device = kind.claim(local_index, local_count)
    with _without_stdout():  # torch 2.10's gloo announces itself there, which would spoil --json
        dist.init_process_group(
            kind.collective_backend, init_method=meeting, rank=index, world_size=count, timeout=COLLECTIVE_TIMEOUT
        )
    assert dist.group.WORLD is not None
    return Rank(index, count, device, dist.group.WORLD)


@contextmanager
def _without_stdout() -> Iterator[None]:
    with os.fdopen(os.dup(1), "wb") as saved, Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 1)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
