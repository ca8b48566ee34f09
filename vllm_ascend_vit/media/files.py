"""From an image or a video file to the tower's input."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from vllm_ascend_vit.media.decoding import Clip, FewerFrames, naming, open_media
from vllm_ascend_vit.media.patches import Processors
from vllm_ascend_vit.planning.plan import Grid


@dataclass(frozen=True)
class Media:
    pixel_values: Tensor
    grid: Grid
    sampled_fps: float | None = None
    """For a video: how many of the sampled pictures fall in a second."""


def check_media(path: Path) -> None:
    """Raise for a file that `load_media` would refuse on sight. Damage inside a picture shows only in decoding."""
    with naming(path):
        open_media(path)


def load_media(path: Path, processors: Processors) -> Media:
    with naming(path):
        source = open_media(path)
        if not isinstance(source, Clip):
            pixels, grid = processors.image(source.picture())
            return Media(torch.from_numpy(pixels), grid)
        try:
            return _sampled(source, processors)
        except FewerFrames as found:
            return _sampled(replace(source, frames=found.frames), processors)


def _sampled(clip: Clip, processors: Processors) -> Media:
    indices = processors.sample(clip.frames, clip.fps)
    pixels, grid = processors.video(clip.pictures(indices), len(indices), clip.size)
    return Media(torch.from_numpy(pixels), grid, clip.fps * max(len(indices) - 1, 1) / max(indices[-1], 1))
