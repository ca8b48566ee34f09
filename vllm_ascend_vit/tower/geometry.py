"""Where each patch lies in its frame: its rotary angles, and its place in the learned position table.

Both follow from the patch's row and its column. So the host makes a small table for each, and the device looks them up.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_ascend_vit.devices.base import upload
from vllm_ascend_vit.planning.plan import Span
from vllm_ascend_vit.planning.shape import VisionShape
from vllm_ascend_vit.tower.rows import window_order


class Geometry(NamedTuple):
    """One row a patch."""

    cos_sin: Tensor
    """fp32 [patches, head_size]: cosines, then sines."""
    corners: Tensor
    """[patches, 4]: the rows of the position table around the patch."""
    weights: Tensor
    """fp32 [patches, 4]: their bilinear weights."""

    def add_positions(self, patches: Tensor, table: Tensor) -> Tensor:
        total = patches.float()
        for corner, weight in zip(self.corners.unbind(1), self.weights.split(1, dim=1), strict=True):
            total.addcmul_(table.index_select(0, corner).float(), weight)
        return total.to(patches.dtype)


def geometry_of(spans: Sequence[Span], shape: VisionShape, table_side: int, device: torch.device) -> Geometry:
    # One set of tables for each height or width, end to end.
    lengths = list({length for frame, _, _ in spans for length in (frame.height, frame.width)})
    starts = dict(zip(lengths, accumulate(lengths, initial=0), strict=False))
    places = [_places(span, shape) + np.array([starts[span.frame.height], starts[span.frame.width]]) for span in spans]
    indices = upload(torch.from_numpy(np.concatenate(places).ravel()), device)
    cos_sin, neighbours, weights = (  # each [patches, row or column, ...]
        upload(torch.cat(tables), device).index_select(0, indices).unflatten(0, (-1, 2))
        for tables in zip(*(_axis(length, shape, table_side) for length in lengths), strict=True)
    )
    return Geometry(
        cos_sin.transpose(1, 2).flatten(1),
        neighbours[:, 1, None, :].add(neighbours[:, 0, :, None], alpha=table_side).flatten(1),
        (weights[:, 0, :, None] * weights[:, 1, None, :]).flatten(1),
    )


def _places(span: Span, shape: VisionShape) -> np.ndarray:
    """[patches, 2]: the row and the column. Patches come one merge unit after another, and row by row inside each."""
    (_, _, height, width), merge = span.frame, shape.merge_size
    patches = np.arange(span.start, span.stop)
    if shape.window_side:
        patches = window_order(height, width, merge, shape.window_side)[patches]
    top, left, down, across = np.unravel_index(patches, (height // merge, width // merge, merge, merge))
    return np.stack([top * merge + down, left * merge + across], axis=1)


@lru_cache(maxsize=256)
def _axis(length: int, shape: VisionShape, table_side: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each row or column: its cosines and sines, the position table's line on either side, and their weights.

    They are kept on the host, outside the memory that vLLM profiles and puts to sleep, and depend on no weight.
    """
    half = shape.head_size // 2
    with torch.device("cpu"):
        frequencies = 1.0 / shape.rotary_base ** (torch.arange(0, half, 2, dtype=torch.float32) / half)
        angles = torch.arange(length)[:, None] * frequencies
        points = torch.linspace(0, table_side - 1, length, dtype=torch.float32)  # corners aligned
    below = points.long()
    above, fraction = (below + 1).clamp(max=table_side - 1), points - below
    return (
        torch.stack([angles.cos(), angles.sin()], dim=1),
        torch.stack([below, above], dim=1),
        torch.stack([1 - fraction, fraction], dim=1),
    )
