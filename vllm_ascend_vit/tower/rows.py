"""Where a rank's rows lie in the batch."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from vllm_ascend_vit.devices.base import upload
from vllm_ascend_vit.planning.plan import Span
from vllm_ascend_vit.planning.shape import TowerShape


def patch_rows(spans: Sequence[Span], shape: TowerShape) -> np.ndarray:
    """Each of the spans' patches, counted in the order of the input."""
    if not shape.window_side:
        return np.concatenate([np.arange(frame.first + start, frame.first + stop) for frame, start, stop in spans])
    sizes = shape.merge_size, shape.window_side
    return np.concatenate([f.first + window_order(f.height, f.width, *sizes)[start:stop] for f, start, stop in spans])


def token_rows(spans: Sequence[Span], shape: TowerShape, device: torch.device) -> Tensor:
    """The spans' rows of the result."""
    return upload(torch.from_numpy(patch_rows(spans, shape)[:: shape.merge_unit] // shape.merge_unit), device)


def window_order_of_tokens(grids: Sequence[Sequence[int]], shape: TowerShape, device: torch.device) -> Tensor:
    """The order in which a host's own blocks hold the tokens of a batch."""
    return token_rows([Span(frame, 0, frame.patches) for frame in shape.frames(grids)], shape, device)


@lru_cache(maxsize=64)
def window_order(height: int, width: int, merge: int, side: int) -> np.ndarray:
    """A frame's patches window by window. In the input they come token by token, in rows across the whole frame."""
    y, x = np.divmod(np.arange(height * width) // merge**2, width // merge)
    return np.lexsort((x * merge // side, y * merge // side))
