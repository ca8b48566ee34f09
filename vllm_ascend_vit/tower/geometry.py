"""Where each patch lies in its frame: its rotary angles, and its place in the learned position table."""

from collections.abc import Sequence
from threading import Lock
from typing import NamedTuple

import torch
from cachetools import LRUCache, cached
from torch import Tensor

from vllm_ascend_vit.devices.base import upload
from vllm_ascend_vit.planning.plan import Span
from vllm_ascend_vit.planning.shape import VisionShape
from vllm_ascend_vit.tower.rows import window_order

CACHE_BYTES = 64 << 20


class Geometry(NamedTuple):
    """One row a patch. Nothing here depends on the weights, so a weight reload cannot make it stale."""

    cos_sin: Tensor
    """fp32 [patches, head_size]: cosines, then sines."""
    corners: Tensor
    """[patches, 4]: the rows of the position table around the patch."""
    weights: Tensor
    """fp32 [patches, 4]: their bilinear weights."""

    def nbytes(self) -> int:
        return self.cos_sin.nbytes + self.corners.nbytes + self.weights.nbytes

    def rows(self, rows: slice) -> "Geometry":
        return Geometry(self.cos_sin[rows], self.corners[rows], self.weights[rows])

    def add_positions(self, patches: Tensor, table: Tensor) -> Tensor:
        total = patches.float()
        for corner, weight in zip(self.corners.unbind(1), self.weights.split(1, dim=1), strict=True):
            total.addcmul_(table.index_select(0, corner).float(), weight)
        return total.to(patches.dtype)


def geometry_of(spans: Sequence[Span], shape: VisionShape, table_side: int, device: torch.device) -> Geometry:
    frames = [_frame_geometry(span.frame.height, span.frame.width, shape, table_side) for span in spans]
    parts = [frame.rows(slice(span.start, span.stop)) for frame, span in zip(frames, spans, strict=True)]
    return Geometry(*(upload(torch.cat(tables), device) for tables in zip(*parts, strict=True)))


@cached(LRUCache(CACHE_BYTES, getsizeof=Geometry.nbytes), lock=Lock())
def _frame_geometry(height: int, width: int, shape: VisionShape, side: int) -> Geometry:
    """Kept on the host, outside the memory that vLLM profiles and puts to sleep."""
    merge = shape.merge_size
    with torch.device("cpu"):
        # Patches come one merge unit after another, and row by row inside each.
        order = (
            torch.arange(height * width).view(height // merge, merge, width // merge, merge).transpose(1, 2).flatten()
        )
        if shape.window_side:
            order = order[window_order(height, width, merge, shape.window_side)]
        y, x = order // width, order % width

        half = shape.head_size // 2
        frequencies = 1.0 / shape.rotary_base ** (torch.arange(0, half, 2, dtype=torch.float32) / half)
        angles = torch.cat([y[:, None] * frequencies, x[:, None] * frequencies], dim=1)

        (rows, row_weights), (columns, column_weights) = _neighbours(height, side), _neighbours(width, side)
    corners = rows[y, :, None] * side + columns[x, None, :]
    weights = row_weights[y, :, None] * column_weights[x, None, :]
    return Geometry(torch.cat([angles.cos(), angles.sin()], dim=1), corners.flatten(1), weights.flatten(1))


def _neighbours(count: int, side: int) -> tuple[Tensor, Tensor]:
    """For `count` points spread over 0 to side - 1, corners aligned: the index on either side, and its weight."""
    points = torch.linspace(0, side - 1, count, dtype=torch.float32)
    below = points.long()
    fraction = points - below
    return torch.stack([below, (below + 1).clamp(max=side - 1)], dim=1), torch.stack([1 - fraction, fraction], dim=1)
