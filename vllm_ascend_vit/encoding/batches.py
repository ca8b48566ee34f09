"""Decode files ahead of the tower, and join small ones so that the planner has frames to spread."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

T = TypeVar("T")

READ_AHEAD = 4


def read_ahead(read: Callable[[str], T], names: Iterable[str]) -> Iterator[T]:
    """`map`, on threads that stay at most READ_AHEAD files ahead."""
    pending: deque[Future[T]] = deque()
    for name in names:
        pending.append(Future())
        # An executor's threads would keep a failed rank alive, and its peers waiting, until a video is decoded.
        Thread(target=_settle, args=(pending[-1], read, name), daemon=True).start()
        if len(pending) == READ_AHEAD:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _settle(future: Future[T], read: Callable[[str], T], name: str) -> None:
    try:
        future.set_result(read(name))
    except BaseException as error:
        future.set_exception(error)


def batched(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Runs of items whose sizes add up to at most `limit`. A larger item goes alone."""
    batch: list[T] = []
    total = 0
    for item in items:
        if batch and total + size_of(item) > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size_of(item)
    if batch:
        yield batch
