"""Watch what really runs, at the level of torch's dispatcher."""

import weakref
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Message(NamedTuple):
    op: str
    bytes_to_peers: int
    smallest_split: int
    has_sizes: bool = False


class Observer(TorchDispatchMode):
    """Records each op, each collective's traffic, and the peak bytes of the tensors made inside it."""

    def __init__(self):
        super().__init__()
        self.ops, self.messages, self.empty_inputs = [], [], []
        self.peak_bytes = self._live_bytes = 0
        self._known = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        self._known.update(x.untyped_storage() for x in inputs if not x.is_mkldnn)
        result = func(*args, **(kwargs or {}))
        name = func.name()
        self.ops.append(name)
        if func.namespace == "c10d":
            self.messages.append(_message(name, args))
        elif not func.is_view and "::new_" not in name and any(x.numel() == 0 for x in inputs):
            self.empty_inputs.append(name)
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and not x.is_mkldnn and x.untyped_storage() not in self._known:
                self._track(x.untyped_storage())
        return result

    def _track(self, storage):
        self._known.add(storage)
        self._change(storage.nbytes())
        weakref.finalize(storage, self._change, -storage.nbytes())

    def _change(self, size):
        self._live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)

    def exchanges(self):
        return [message for message in self.messages if "alltoall" in message.op]


def _message(name, args):
    group = torch.distributed.ProcessGroup.unbox(next(x for x in args if isinstance(x, torch.ScriptObject)))
    ranks = group.size()
    if "alltoall" in name:
        _, sent, _, received_splits, splits = args[:5]
        if not splits:
            return Message(name, sent.nbytes // ranks * (ranks - 1), sent.numel() // ranks)
        return Message(name, (sum(splits) - splits[group.rank()]) * sent.itemsize, min(*splits, *received_splits), True)
    if "allreduce" in name:
        # The least that any all-reduce sends: a reduce-scatter and an all-gather.
        (tensor,) = args[0]
        return Message(name, 2 * tensor.nbytes * (ranks - 1) // ranks, tensor.numel())
    sent = tree_leaves(args[1])[0]
    return Message(name, sent.nbytes * (ranks - 1), sent.numel())
