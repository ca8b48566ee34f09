"""Decode files ahead of the tower, and join small ones so that the planner has frames to spread."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import TypeVar

T = TypeVar("T")

READ_AHEAD = 4


def read_ahead(read: Callable[[str], T], names: Iterable[str]) -> Iterator[T]:
    """`map`, on threads that stay at most READ_AHEAD files ahead."""
    # Unlike an executor's, these threads don't keep a failed rank alive until its video is decoded.
    with ThreadPool(READ_AHEAD) as threads:
        pending: deque[AsyncResult[T]] = deque()
        for name in names:
            pending.append(threads.apply_async(read, (name,)))
            if len(pending) == READ_AHEAD:
                yield pending.popleft().get()
        while pending:
            yield pending.popleft().get()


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
