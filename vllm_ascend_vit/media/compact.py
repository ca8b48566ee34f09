"""Patches as they travel: bytes, with a still image once and each distinct frame once. The device makes up the rest."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_ascend_vit.devices.base import upload

_SAMPLES = 251


class Normalisation(NamedTuple):
    """`(byte - mean) / std` for each channel, in float32."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def table(self) -> Tensor:
        """[channels, 256], on the host."""
        return self._compute(all_bytes(len(self.mean)))[0, :, 0]

    def __call__(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """Of [patches, channels, steps, values], and equal to the host's result on any device."""
        if _rounds_as_the_host(self, pixels.device, dtype):
            return self._compute(pixels).to(dtype)
        table = upload(self.table().to(dtype), pixels.device)
        return torch.stack([row[channel.int()] for row, channel in zip(table, pixels.unbind(1), strict=True)], dim=1)

    def _compute(self, pixels: Tensor) -> Tensor:
        mean, std = upload(torch.tensor(self, dtype=torch.float32, device="cpu"), pixels.device)[..., None, None]
        return pixels.float().sub_(mean).div_(std)


def all_bytes(channels: int) -> Tensor:
    return torch.arange(256, device="cpu").to(torch.uint8).repeat(1, channels, 1, 1)


@lru_cache(maxsize=64)
def _rounds_as_the_host(normalisation: Normalisation, device: torch.device, dtype: torch.dtype) -> bool:
    """An accelerator's division may be off in the last place."""
    there = normalisation._compute(all_bytes(len(normalisation.mean)).to(device)).to(dtype)
    return torch.equal(there[0, :, 0].cpu(), normalisation.table().to(dtype))


class Patches(NamedTuple):
    """One image or video."""

    pixels: Tensor
    """[distinct frames, patches, channels, steps, side * side]. A still image has one step."""
    order: Sequence[int]
    """Which of those each frame is."""
    steps: int
    normalisation: Normalisation | None

    @classmethod
    def without_repeats(cls, pixels: Tensor, steps: int, normalisation: Normalisation | None = None) -> "Patches":
        """Takes over `pixels`, which has every frame, on the host."""
        originals = _originals(pixels.numpy())
        places = {frame: place for place, frame in enumerate(dict.fromkeys(originals))}
        if len(places) < len(pixels):
            pixels = torch.from_numpy(pixels.numpy()[list(places)])
        return cls(pixels, [places[frame] for frame in originals], steps, normalisation)


def _originals(frames: np.ndarray) -> list[int]:
    """For each frame, the first that has the same bytes. Most differ in a few samples, and are not read further."""
    frames = frames.reshape(*frames.shape[:2], -1).view(np.uint8)
    samples = [frame.ravel()[:: frame.size // _SAMPLES | 1].tobytes() for frame in frames]
    if len(set(samples)) == len(samples):
        return list(range(len(frames)))
    words = frames.view(np.uint64) if frames.shape[-1] % 8 == 0 else frames
    first_with_sums: dict[bytes, int] = {}
    firsts = [first_with_sums.setdefault(frame.sum(axis=1).tobytes(), index) for index, frame in enumerate(words)]
    return [
        first if first == index or np.array_equal(words[first], words[index]) else index
        for index, first in enumerate(firsts)
    ]


class PatchBatch:
    """Stands for the `pixel_values` of some images, or of some videos."""

    def __init__(self, items: Sequence[Patches]) -> None:
        self.repeats: dict[int, int] = {}
        """From a frame to the earlier one that it equals, both counted through the batch."""
        self._frames: dict[int, tuple[Patches, int]] = {}
        """By the patches that come before."""
        self._normalised = any(item.normalisation for item in items)
        patches = 0
        for item in items:
            first_at: dict[int, int] = {}
            for place in item.order:
                if (original := first_at.setdefault(place, len(self._frames))) != len(self._frames):
                    self.repeats[len(self._frames)] = original
                self._frames[patches] = item, place
                patches += item.pixels.shape[1]
        _, _, channels, _, values = items[0].pixels.shape
        self.shape = (patches, channels * items[0].steps * values)

    def rows(
        self, wanted: Sequence[tuple[int, slice | np.ndarray]], device: torch.device, dtype: torch.dtype
    ) -> Tensor:
        """Some rows of each frame, which is named by its first. In `dtype`, unless no item is normalised."""
        pieces = [(*self._frames[first], rows) for first, rows in wanted]
        results = []
        for (normalisation, steps, _), alike in groupby(pieces, lambda piece: _form(piece[0])):
            pixels = upload(_joined([item.pixels[place, rows] for item, place, rows in alike]), device)
            if normalisation:
                pixels = normalisation(pixels, dtype)
            elif self._normalised:
                pixels = pixels.to(dtype)
            results.append(pixels.expand(-1, -1, steps, -1).flatten(1))
        return _joined(results)

    def whole(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self.rows([(first, slice(None)) for first in self._frames], device, dtype)


def _form(item: Patches) -> tuple[Normalisation | None, int, int]:
    return item.normalisation, item.steps, item.pixels.shape[3]


def _joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]
