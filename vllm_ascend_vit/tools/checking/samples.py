"""Built-in pictures and recordings of awkward sizes, drawn as the tower's input so that they need no processor."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_vit.planning.plan import Grid
from vllm_ascend_vit.planning.shape import AudioShape, VisionShape

# Frames, height and width in tokens: one token, a strip, a tower, a picture wider than the position table, a video.
# Their 341 tokens divide by no count of ranks below 11.
_SIZES = ((1, 1, 1), (1, 1, 19), (1, 17, 3), (1, 9, 25), (3, 3, 5))
# In steps: one patch, part of a chunk, exactly one frame, and several frames with a ragged end.
_LENGTHS = (5, 61, 800, 1937)


def awkward_recordings(shape: AudioShape) -> tuple[Tensor, list[Grid]]:
    features = _draw(1, 1, shape.mel_bins, sum(_LENGTHS), torch.Generator().manual_seed(0))
    return features[0, 0], [(steps, steps) for steps in _LENGTHS]


def awkward_pictures(shape: VisionShape) -> tuple[Tensor, list[Grid]]:
    generator = torch.Generator().manual_seed(0)
    merge, side, pixels = shape.merge_size, shape.patch_size, []
    for frames, height, width in _SIZES:
        times = frames * shape.temporal_patch_size if frames > 1 else 1  # a still image repeats along time
        drawn = _draw(times, shape.channels, height * merge * side, width * merge * side, generator)
        drawn = drawn.expand(frames * shape.temporal_patch_size, -1, -1, -1)
        patches = drawn.reshape(frames, -1, shape.channels, height, merge, side, width, merge, side)
        pixels.append(patches.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, shape.patch_values))
    return torch.cat(pixels), [(frames, height * merge, width * merge) for frames, height, width in _SIZES]


def _draw(count: int, channels: int, height: int, width: int, generator: torch.Generator) -> Tensor:
    """Blocks of colour at several scales, between -1 and 1."""
    picture = torch.zeros(count, channels, height, width)
    for block, strength in ((97, 0.5), (23, 0.3), (3, 0.2)):
        colours = torch.rand(count, channels, height // block + 1, width // block + 1, generator=generator)
        picture += strength * F.interpolate(2 * colours - 1, (height, width))
    return picture
