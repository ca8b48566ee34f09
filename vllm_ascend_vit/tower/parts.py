"""The host's layers, as the forward pass sees them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

Layer = Callable[[Tensor], Tensor]


class Block(NamedTuple):
    norm1: nn.LayerNorm
    qkv: Layer
    proj: Layer
    norm2: nn.LayerNorm
    mlp: Layer


class Tap(NamedTuple):
    """Turns the patches after one block into `size` columns of the result, one row a token."""

    block: int
    size: int
    read: Layer


class Parts(NamedTuple):
    embed: Layer
    """From rows of `pixel_values`, already on the device, to patches."""
    position_table: Tensor
    blocks: Sequence[Block]
    taps: Sequence[Tap]
    """In the order of the result's columns."""
