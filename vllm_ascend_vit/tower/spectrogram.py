"""From columns of `input_features` to patches. Chunks are convolved apart, so a rank takes only those it needs."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.devices.base import upload
from vllm_ascend_vit.planning.plan import Grid, Span
from vllm_ascend_vit.planning.shape import AudioShape
from vllm_ascend_vit.tower.forward import Setup
from vllm_ascend_vit.tower.parts import Embed
from vllm_ascend_vit.tower.rows import patch_rows


class _Chunks(NamedTuple):
    columns: np.ndarray
    """[chunks, steps]: the column of the input for each step of each chunk."""
    padding: np.ndarray
    """[chunks, steps]: true past the end of a recording."""
    wanted: np.ndarray
    """Which of all the chunks' patches were asked for."""


def unpadded_grids(feature_lens: Tensor) -> Tensor:
    """For recordings that lie end to end."""
    return feature_lens.cpu().reshape(-1, 1).expand(-1, 2)


def embed_spectrogram(encoder: Any, shape: AudioShape, setup: Setup) -> Embed:
    def convolve(chunks: Tensor) -> Tensor:
        """From [chunks, mel bins, steps] to [chunks, patches, width]."""
        x = chunks.unsqueeze(3).contiguous().permute(0, 3, 1, 2)  # channels last, which convolutions prefer
        for convolution in (encoder.conv2d1, encoder.conv2d2, encoder.conv2d3):
            x = torch.ops.aten.gelu_(convolution(x))
        return encoder.conv_out(x.permute(0, 3, 1, 2).flatten(2).contiguous())

    def embed(features: Tensor, grids: Sequence[Grid], spans: Sequence[Span]) -> tuple[Tensor, Tensor]:
        columns, padding, wanted = map(torch.from_numpy, _chunks(grids, patch_rows(spans, shape), shape))
        send = partial(upload, device=setup.device)
        picked = features.index_select(1, upload(columns.flatten(), features.device))
        chunks = send(picked).to(setup.dtype).unflatten(1, columns.shape).masked_fill_(send(padding), 0).transpose(0, 1)

        tiles = chunks.split(device_for(setup.device).chunk_tile)
        patches = torch.cat([convolve(tile) for tile in tiles])
        patches += encoder.positional_embedding.positional_embedding[: patches.shape[1]].to(setup.dtype)

        # There is no rotary here: a turn by no angle leaves the packing kernel only its layout to do.
        cos_sin = patches.new_zeros(len(wanted), shape.head_size, dtype=torch.float32)
        cos_sin[:, : shape.head_size // 2] = 1
        return patches.flatten(0, 1).index_select(0, send(wanted)), cos_sin

    return embed


def _chunks(grids: Sequence[Grid], rows: np.ndarray, shape: AudioShape) -> _Chunks:
    patches, widths = np.array([(shape.patches(grid), grid[1]) for grid in grids]).T
    last_columns, last_patches = widths.cumsum(), patches.cumsum()
    recording = last_patches.searchsorted(rows, side="right")
    chunk, patch = np.divmod(rows - (last_patches - patches)[recording], shape.chunk_patches)
    starts, one_row, chunk_of_row = np.unique(
        (last_columns - widths)[recording] + chunk * shape.chunk_steps, return_index=True, return_inverse=True
    )
    # The hosts pad chunks to the longest in the batch, and the convolutions can tell how far that is.
    steps = min(shape.chunk_steps, widths.max())
    columns, ends = starts[:, None] + np.arange(steps), last_columns[recording[one_row], None]
    return _Chunks(np.minimum(columns, ends - 1), columns >= ends, chunk_of_row * -(-steps // shape.STRIDE) + patch)
