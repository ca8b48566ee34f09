"""What a device tells the rest of the package: its capabilities and the kernels that it offers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class TowerSpec:
    """What a kernel of the tower is chosen for."""

    dtype: torch.dtype
    heads: int
    head_size: int
    shared_heads: tuple[int, ...] = ()
    """The other head counts that attention meets, in a rank's pieces of shared frames."""
    padded_head_size: int | None = None
    """What `rotary_pack` pads whole frames to, for the attention that was chosen."""


@dataclass(frozen=True)
class MropeSpec:
    """What an mrope kernel is chosen for."""

    dtype: torch.dtype
    table_dtype: torch.dtype
    query_heads: int
    key_heads: int
    head_size: int
    rotary_size: int
    sections: tuple[int, ...]
    interleaved: bool
    query_normed: bool
    key_normed: bool


def upload(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)` that leaves the host free. From pageable memory, even a non-blocking copy waits for the stream."""
    if x.is_cpu and device.type != "cpu":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


@dataclass(frozen=True)
class Lengths:
    """Rows of each frame in one attention call. They stay on the host, so that no layer waits for the device."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    _offsets: dict[torch.device, Tensor] = field(default_factory=dict, compare=False, repr=False)

    def offsets(self, device: torch.device) -> Tensor:
        """int32 [2, frames + 1]: where each frame's queries and keys start. Copied to the device once a pass."""
        if device not in self._offsets:
            starts = [list(accumulate(lengths, initial=0)) for lengths in (self.queries, self.keys)]
            self._offsets[device] = upload(torch.tensor(starts, dtype=torch.int32, device="cpu"), device)
        return self._offsets[device]


@dataclass(frozen=True)
class Candidate:
    """One implementation of an op. `run` has the signature of the op's reference."""

    name: str
    run: Callable[..., Any]
    ours: bool = False
    """Our C++ or Triton, as opposed to a kernel from torch, the vendor or the host."""
    padded_head_size: int | None = None
    """Attention only: the kernel needs Q, K and V contiguous and zero-padded to this head size."""
    missing: Exception | None = None
    """Set where this only holds the place of candidates that could not be listed. Running it raises that error."""


def listed(name: str, source: Callable[[], list[Candidate]]) -> list[Candidate]:
    """The candidates of one source. If listing them raises, the self-check drops `name` and goes on with the rest."""
    try:
        return source()
    except Exception as error:  # a driver or a library can raise anything
        return [Candidate(name, partial(_fail, error), missing=error)]


def _fail(error: Exception, *_: Any) -> None:
    raise error


class Device:
    """A kind of device. A subclass overrides what it can do better than plain PyTorch."""

    type: str
    collective_backend: str
    row_tile: int | None = None
    """Rows that go through a block's linear layers at a time; None is all of them."""
    chunk_tile: int = 64
    """Chunks of sound that go through the convolutions at a time. Each takes megabytes."""
    timing_rows: int = 4096
    """Rows on which the self-check times candidates: enough that launches don't decide."""
    synchronous: bool = False
    """Whether reading a tensor's value costs no wait."""
    needs_fused_attention: bool = True
    """Whether the reference, which launches kernels for each frame in turn, is only a last resort."""
    native_reduce_scatter: bool = True
    """Whether the collective backend's reduce-scatter sends only half of what its all-reduce does."""

    def is_available(self) -> bool:
        module = getattr(torch, self.type, None)
        return module is not None and module.is_available()

    def count(self) -> int | None:
        """How many ranks this machine can hold, or None if ranks share the device."""
        return torch.get_device_module(self.type).device_count()

    def claim(self, local_rank: int, local_ranks: int) -> torch.device:
        """Bind this process to its part of the machine."""
        torch.get_device_module(self.type).set_device(local_rank)
        return torch.device(self.type, local_rank)

    def name(self) -> str:
        return torch.get_device_module(self.type).get_device_name()

    def toolkit(self) -> str | None:
        """The vendor's software under torch, and its version."""
        return None

    def why_unseen(self) -> str | None:
        """What to check, if this machine seems meant to have such a device but has none."""
        return None

    def use_full_float32(self) -> None:
        """Turn off any shortcut that rounds fp32 inputs, for this process."""

    def synchronize(self) -> None:
        torch.get_device_module(self.type).synchronize()

    def watch_memory(self) -> Callable[[], int]:
        """Returns a function that gives the most bytes in use since now, beyond those in use now."""
        module = torch.get_device_module(self.type)
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        return lambda: module.max_memory_allocated() - before

    def profile_name(self) -> str:
        """The built-in device profile to plan with until the user calibrates one."""
        return "gpu"

    def candidates(self, op: str, spec: TowerSpec | MropeSpec) -> list[Candidate]:
        """All that this device offers beside the reference. Launches nothing, and never raises."""
        if isinstance(spec, MropeSpec):
            return listed(self.type, partial(self.mrope_candidates, spec))
        return listed(self.type, partial(self.tower_candidates, op, spec))

    def tower_candidates(self, op: str, spec: TowerSpec) -> list[Candidate]:
        """Kernels for one of the tower's ops whose limits `spec` is within."""
        return []

    def mrope_candidates(self, spec: MropeSpec) -> list[Candidate]:
        return []

    def emulates(self, dtype: torch.dtype) -> bool:
        """Whether matmuls in this dtype are slower than in float32, for want of the instructions."""
        return False

    def pack_linear(self, linear: nn.Linear, activation: str | None) -> nn.Module | None:
        """A faster form of a layer whose weights we own, ending in the activation of that name if given."""
        return None
