"""Resize pictures and cut them into patches of bytes, in bands, on several threads. The result is torch's exactly."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib import import_module
from typing import NamedTuple

import numpy as np
import psutil
import torch
from PIL.Image import Image, frombuffer

from vllm_ascend_vit.media.compact import Normalisation, Patches
from vllm_ascend_vit.media.resampling import Axis, bicubic_axis

_MOST_THREADS = 16
_BAND_PIXELS = 2**19  # about half a millisecond's work, against 0.1 ms of Python

Picture = Image | np.ndarray
"""RGB; an array is uint8 [height, width, 3]."""


class Cut(NamedTuple):
    """What to make of one image or video."""

    pictures: Sequence[Picture]
    height: int
    width: int
    """In patches, like the height."""
    side: int
    merge: int
    steps: int
    """Pictures in a frame."""
    normalisation: Normalisation | None

    @property
    def frames(self) -> int:
        return -(-len(self.pictures) // self.steps)


def threads() -> int:
    return min(len(psutil.Process().cpu_affinity()), _MOST_THREADS)


@cache
def _pool(_: int) -> ThreadPoolExecutor:
    """One for each process id: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(threads(), "vllm-ascend-vit")


def cut_all(cuts: Sequence[Cut]) -> list[Patches]:
    import_module("vllm_ascend_vit._C")
    results = [_room_for(cut) for cut in cuts]
    bands = [band for cut, pixels in zip(cuts, results, strict=True) for band in _bands(cut, pixels)]
    for _ in (map if len(bands) == 1 else _pool(os.getpid()).map)(lambda band: band(), bands):
        pass
    return [
        Patches.without_repeats(torch.from_numpy(pixels).flatten(-2), cut.steps, cut.normalisation)
        for cut, pixels in zip(cuts, results, strict=True)
    ]


def _room_for(cut: Cut) -> np.ndarray:
    """From numpy, which asks for huge pages."""
    steps = cut.steps if len(cut.pictures) > 1 else 1
    return np.empty((cut.frames, cut.height * cut.width, 3, steps, cut.side, cut.side), np.uint8)


def _bands(cut: Cut, pixels: np.ndarray) -> Iterator[Callable[[], None]]:
    first, token = cut.pictures[0], cut.side * cut.merge
    width, height = first.size if isinstance(first, Image) else first.shape[1::-1]
    across, down = bicubic_axis(width, cut.width * cut.side), bicubic_axis(height, cut.height * cut.side)
    token_rows, row_patches = cut.height // cut.merge, cut.width * cut.merge
    work = max(width * height, cut.height * cut.width * cut.side**2)
    band_rows = -(-token_rows * _BAND_PIXELS // work)
    frames, _, _, steps, _, _ = pixels.shape
    for index in range(frames * steps):
        picture = cut.pictures[min(index, len(cut.pictures) - 1)]  # the last one fills its frame
        for start in range(0, token_rows, band_rows):
            stop = start + band_rows
            out = pixels[index // steps, start * row_patches : stop * row_patches, :, index % steps]
            yield partial(_resize_band, picture, across, down.part(start * token, stop * token), cut.merge, out)


def _resize_band(picture: Picture, across: Axis, down: Axis, merge: int, out: np.ndarray) -> None:
    top, bottom = down.inputs
    if isinstance(picture, Image):
        # Pillow holds four bytes a pixel. Pasting is its one way out that copies once, and without the GIL.
        rows = np.empty((min(bottom, picture.height) - top, picture.width, 4), np.uint8)
        band = frombuffer("RGBX", rows.shape[1::-1], rows, "raw", "RGBX", 0, 1)
        band.im.paste(picture.im, (0, -top, picture.width, picture.height - top))
    else:
        rows = np.ascontiguousarray(picture[top:bottom])
    axes = [torch.from_numpy(value) if isinstance(value, np.ndarray) else value for value in (*across, *down)]
    torch.ops.vllm_ascend_vit_cpu.resize_into_patches.default(
        torch.from_numpy(rows), top, *axes, merge, torch.from_numpy(out)
    )
