"""Resize pictures and cut them into patches, one at a time, by a checkpoint's rules."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image

from vllm_ascend_vit.planning.plan import Grid


class Processors(NamedTuple):
    pictures: Any
    """The checkpoint's image processor."""
    videos: Any
    """Its video processor's settings, with `frames_to_take` and `frame_size`."""

    def rules(self) -> dict[str, Any]:
        """All that decides the result, for comparing one machine's checkpoint with another's."""
        return {
            "pixel budgets": [(one.size["shortest_edge"], one.size["longest_edge"]) for one in self],
            "normalisation": [(one.image_mean, one.image_std) for one in self],
            "frame sampling": (self.videos.fps, self.videos.min_frames, self.videos.max_frames),
        }

    def image(self, picture: Image, **options: Any) -> tuple[np.ndarray, Grid]:
        output = self.pictures(images=[picture], return_tensors="np", **options)
        _, height, width = output["image_grid_thw"][0].tolist()
        return output["pixel_values"], (1, height, width)

    def sample(self, frames: int, fps: float) -> list[int]:
        """Which frames of a video to take."""
        return [0] if frames == 1 else self.videos.frames_to_take(frames, fps).tolist()

    def video(self, pictures: Iterable[Image], count: int, size: tuple[int, int]) -> tuple[np.ndarray, Grid]:
        """The patches of `count` sampled pictures that are shown at `size`, a width and a height."""
        video = self.videos
        depth, side = video.temporal_patch_size, video.patch_size
        # Some versions of transformers refuse a side under one token, and others a single frame.
        token = side * video.merge_size
        width, height = (max(length, length * token // min(size)) for length in size)
        height, width = video.frame_size(max(count, depth), height, width, token)
        grid = (-(-count // depth), height // side, width // side)
        patches = np.empty((grid[0], grid[1] * grid[2], 3, depth, side * side), np.float32)
        for index, picture in enumerate(pictures):
            resized = picture.resize((width, height), video.resample)
            still, _ = self.image(resized, do_resize=False, image_mean=video.image_mean, image_std=video.image_std)
            # To the end of the patch's depth, so that an odd last picture repeats.
            patches[index // depth, :, :, index % depth :] = still.reshape(patches.shape[1:])[:, :, :1]
        return patches.reshape(-1, 3 * depth * side * side), grid
