"""Count what one tower block asks of the device, outside its matmuls and attention."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from vllm_ascend_vit.devices.triton.launcher import Launcher

MATMULS = ("gemm", "linear", "addmm", "attention")
WRITE_ONLY = ("aten::copy_", "aten::zero_", "aten::fill_")
READBACKS = ("cpu", "item", "tolist", "numpy", "nonzero", "equal", "__bool__", "__int__", "__float__", "__index__")


@dataclass
class Count:
    launches: list = field(default_factory=list)
    bytes: int = 0
    """Each launch reads its inputs once and writes its outputs once."""
    readbacks: list = field(default_factory=list)
    """Calls that make the host wait for a tensor that is on the device."""
    running: bool = False

    def launch(self, name, tensors):
        if self.running:
            self.launches.append(name)
            self.bytes += sum(x.numel() * x.itemsize for x in tree_leaves(tensors) if torch.is_tensor(x))


class _Launches(TorchDispatchMode):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = op._schema.name
        if not op.is_view and not any(word in name for word in ("empty", "_unsafe_view", *MATMULS)):
            self.count.launch(name, [args[name in WRITE_ONLY :], kwargs, result])
        return result


class _Readbacks(TorchFunctionMode):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if self.count.running and function.__name__ in READBACKS:
            self.count.readbacks.append(function.__name__)
        return function(*args, **(kwargs or {}))


@contextmanager
def count_block(visual):
    """Counts from the first block's QKV projection to the second's."""
    count, launch = Count(), Launcher.launch

    def counted_launch(self, kernel, tasks, **arguments):
        count.launch(kernel.fn.__name__, [arguments, arguments.get("residual")])  # which is read and written
        with _disable_current_modes(), torch._C.DisableTorchFunction():  # the interpreter's own work
            launch(self, kernel, tasks, **arguments)

    with (
        visual.blocks[0].attn.qkv.register_forward_pre_hook(lambda *_: setattr(count, "running", True)),
        visual.blocks[1].attn.qkv.register_forward_pre_hook(lambda *_: setattr(count, "running", False)),
        patch.object(Launcher, "launch", counted_launch),
        _Launches(count),
        _Readbacks(count),
    ):
        yield count
