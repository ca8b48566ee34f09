"""One pool of real gloo ranks for all tests. A test's group is a subgroup of it, unless it takes all eight."""

import torch.distributed as dist

from vllm_ascend_vit.tools.ranks import RankPool

WORLD = 8
_groups = {}


class Groups:
    def __init__(self):
        self._pool = None

    def run(self, size, function, *arguments, **options):
        """Each rank's `function(group, ...)` on a group of `size`, in the group's order."""
        self._pool = self._pool or RankPool(WORLD, "cpu")
        try:
            return self._pool.run(_on_group, size, function, arguments, options)[-size:]
        except BaseException:
            self._pool = None  # a failure ends the pool
            raise

    def close(self):
        if self._pool:
            self._pool.close()


def _on_group(rank, size, function, arguments, options):
    # The last ranks, so that a rank's number in the group differs from its number in the world.
    members = list(range(WORLD - size, WORLD))
    if size not in _groups:
        _groups[size] = dist.new_group(members)
    return function(_groups[size], *arguments, **options) if rank.index in members else None


def error_of(function, *arguments, **options):
    """The message of the ValueError that a call raises. Ranks return it, since raising would end the pool."""
    try:
        function(*arguments, **options)
    except ValueError as error:
        return str(error)
    raise AssertionError("no error was raised")
