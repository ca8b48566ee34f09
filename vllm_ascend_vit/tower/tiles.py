"""A rank's rows of the residual stream, in tiles that go through the linear layers one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.planning.plan import Span
from vllm_ascend_vit.planning.shape import TowerShape
from vllm_ascend_vit.tower.geometry import geometry_of
from vllm_ascend_vit.tower.parts import Parts


@dataclass
class Tile:
    rows: slice
    tokens: slice
    cos_sin: Tensor
    _residual: Tensor
    _pending: Tensor | None = None

    def add(self, delta: Tensor) -> None:
        """Add to the residual. The sum is put off, so that the next norm makes it in the same pass."""
        self._pending = delta

    def normed(self, norm: nn.LayerNorm, add_layer_norm: Callable[..., tuple[Tensor, Tensor]]) -> Tensor:
        if self._pending is None:
            return norm(self._residual)
        normed, self._residual = add_layer_norm(self._residual, self._pending, norm.weight, norm.bias, norm.eps)
        self._pending = None
        return normed

    def patches(self) -> Tensor:
        if self._pending is not None:
            self._residual += self._pending
            self._pending = None
        return self._residual


def batch_rows(spans: Sequence[Span], device: torch.device, unit: int = 1) -> Tensor:
    """The spans' rows of `pixel_values`; with the merge unit as `unit`, their rows of the result."""
    rows = [np.arange((s.frame.first + s.start) // unit, (s.frame.first + s.stop) // unit) for s in spans]
    return torch.from_numpy(np.concatenate(rows)).to(device, non_blocking=True)


def embed(parts: Parts, shape: TowerShape, pixels: Tensor, spans: Sequence[Span]) -> list[Tile]:
    """Embed these patches only. An idle rank gets no tiles, and so launches nothing."""
    if not spans:
        return []
    device, unit = parts.position_table.device, shape.merge_unit
    source, geometry = batch_rows(spans, pixels.device), geometry_of(spans, shape, device)
    tokens = len(source) // unit
    count = -(-len(source) // (device_for(device).row_tile or len(source)))
    step = -(-tokens // count)
    tiles = []
    for start in range(0, tokens, step):
        stop = min(start + step, tokens)
        rows = slice(start * unit, stop * unit)
        place = geometry.rows(rows)
        patches = parts.embed(pixels.index_select(0, source[rows]).to(device, non_blocking=True))
        tiles.append(Tile(rows, slice(start, stop), place.cos_sin, place.add_positions(patches, parts.position_table)))
    return tiles
