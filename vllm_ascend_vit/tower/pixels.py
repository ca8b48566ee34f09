"""From rows of `pixel_values` to patches."""

from collections.abc import Sequence
from math import isqrt
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_vit.devices.base import upload
from vllm_ascend_vit.planning.plan import Grid, Span
from vllm_ascend_vit.planning.shape import VisionShape
from vllm_ascend_vit.tower.forward import Setup
from vllm_ascend_vit.tower.geometry import geometry_of
from vllm_ascend_vit.tower.parts import Embed, Layer, Values
from vllm_ascend_vit.tower.rows import patch_rows, window_order


def embed_pixels(visual: Any, position_table: Tensor | None, shape: VisionShape, setup: Setup) -> Embed:
    project = _patch_embed(visual.patch_embed)
    normalize = getattr(visual, "input_norm", Tensor.to)  # vLLM 0.36 sends raw bytes and normalises them here
    table_side = 1 if position_table is None else isqrt(len(position_table))

    def embed(pixels: Values, grids: Sequence[Grid], spans: Sequence[Span]) -> tuple[Tensor, Tensor]:
        patches = project(normalize(_rows_on_device(pixels, spans, shape, setup), setup.dtype))
        place = geometry_of(spans, shape, table_side, setup.device)
        return patches if position_table is None else place.add_positions(patches, position_table), place.cos_sin

    return embed


def _rows_on_device(pixels: Values, spans: Sequence[Span], shape: VisionShape, setup: Setup) -> Tensor:
    if isinstance(pixels, Tensor):
        rows = upload(torch.from_numpy(patch_rows(spans, shape)), pixels.device)
        return upload(pixels.index_select(0, rows), setup.device)
    wanted: list[tuple[int, slice | np.ndarray]] = [
        (frame.first, window_order(frame.height, frame.width, shape.merge_size, shape.window_side)[start:stop])
        if shape.window_side
        else (frame.first, slice(start, stop))
        for frame, start, stop in spans
    ]
    return pixels.rows(wanted, setup.device, setup.dtype)


def _patch_embed(module: Any) -> Layer:
    """The convolution covers a whole patch, so it is one matmul, unless the host has wrapped or replaced it."""
    convolution = getattr(module, "proj", None)
    if not hasattr(convolution, "kernel_size") or any(module.proj.children()):
        return module
    return lambda pixels: F.linear(pixels, module.proj.weight.flatten(1), module.proj.bias)
