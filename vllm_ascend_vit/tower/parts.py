"""The host's layers, as the forward pass sees them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from vllm_ascend_vit.planning.plan import Grid, Span

if TYPE_CHECKING:
    from torch import Tensor

    from vllm_ascend_vit.media.compact import PatchBatch

Values: TypeAlias = "Tensor | PatchBatch"
Layer = Callable[["Tensor"], "Tensor"]

Embed = Callable[[Any, Sequence[Grid], Sequence[Span]], tuple["Tensor", "Tensor"]]
"""From all the `Values`, on any device, and their grids to some spans' patches and their `cos_sin`."""


class Norm(NamedTuple):
    alone: Layer
    of_sum: "Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]"
    """The norm of a residual plus a delta, and that sum."""


class Block(NamedTuple):
    norm1: Norm
    qkv: Layer
    proj: Layer
    norm2: Norm
    mlp: Layer
    saturates: bool = False
    """Whether the host clamps what overflows float16 in this block's result."""


class Tap(NamedTuple):
    """Turns the patches after one block into `size` columns of the result, one row a token."""

    block: int
    size: int
    read: Layer


class Parts(NamedTuple):
    embed: Embed
    blocks: Sequence[Block]
    taps: Sequence[Tap]
    """In the order of the result's columns."""
