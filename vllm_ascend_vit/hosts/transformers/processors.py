"""A checkpoint's rules for sampling, resizing and normalising, without torchvision.

transformers' video processor needs torchvision, and all frames at full size at once. So it only says which frames to
take and how large, and Pillow and the image processor's Pillow form do the work, one frame at a time.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL.Image import Image
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize as resize_frame
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor, smart_resize
from transformers.video_utils import VideoMetadata

from vllm_ascend_vit.hosts.transformers.config import Model, load_config
from vllm_ascend_vit.hosts.transformers.models import VISION
from vllm_ascend_vit.planning.plan import Grid

_FPS = 2  # what Qwen recommends, for the checkpoints that name no rate


class _Qwen2VLVideoRules(Qwen3VLVideoProcessor):
    """The defaults and the sampling of transformers' Qwen2VLVideoProcessor, whose module imports torchvision."""

    image_mean, image_std = OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
    patch_size = 14

    def __init__(self, size: dict[str, int] | None = None, **settings: Any) -> None:
        size = size or {"shortest_edge": 128 * 28**2, "longest_edge": 768 * 28**2}
        older_names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
        budget = {name: settings.pop(older, None) or size[name] for name, older in older_names.items()}
        super().__init__(size=budget, **settings)

    def sample_frames(self, metadata: VideoMetadata) -> np.ndarray:
        total = metadata.total_num_frames
        count = len(super().sample_frames(metadata))
        count -= count % self.temporal_patch_size
        return np.arange(count) * total // count


class Processors:
    def __init__(self, model: Model) -> None:
        config = load_config(model)
        config.tower(VISION, model)
        self._as_a_whole = config.kind.sizes_video_as_a_whole
        self._image: Any = Qwen2VLImageProcessorPil.from_pretrained(model)
        video = Qwen3VLVideoProcessor if self._as_a_whole else _Qwen2VLVideoRules
        self._video: Any = video.from_pretrained(model)
        self._video.fps = self._video.fps or _FPS

    def rules(self) -> dict[str, Any]:
        """All that decides the result, for comparing one machine's checkpoint with another's."""
        image, video = self._image, self._video
        return {
            "pixel budgets": [(one.size["shortest_edge"], one.size["longest_edge"]) for one in (image, video)],
            "normalisation": [(one.image_mean, one.image_std) for one in (image, video)],
            "frame sampling": (video.fps, video.min_frames, video.max_frames),
        }

    def image(self, picture: Image, **options: Any) -> tuple[np.ndarray, Grid]:
        output = self._image(images=[picture], return_tensors="np", **options)
        _, height, width = output["image_grid_thw"][0].tolist()
        return output["pixel_values"], (1, height, width)

    def sample(self, frames: int, fps: float) -> list[int]:
        """Which frames of a video to take."""
        if frames == 1:
            return [0]
        return self._video.sample_frames(VideoMetadata(total_num_frames=frames, fps=fps)).tolist()

    def video(self, pictures: Iterable[Image], count: int, size: tuple[int, int]) -> tuple[np.ndarray, Grid]:
        """The patches of `count` sampled pictures that are shown at `size`, a width and a height."""
        video = self._video
        depth, side = video.temporal_patch_size, video.patch_size
        width, height = self._video_size(count, size)
        grid = (-(-count // depth), height // side, width // side)
        patches = np.empty((grid[0], grid[1] * grid[2], 3, depth, side * side), np.float32)
        for index, picture in enumerate(pictures):
            resized = picture.resize((width, height), video.resample)
            still, _ = self.image(resized, do_resize=False, image_mean=video.image_mean, image_std=video.image_std)
            # To the end of the patch's depth, so that an odd last picture repeats.
            patches[index // depth, :, :, index % depth :] = still.reshape(patches.shape[1:])[:, :, :1]
        return patches.reshape(-1, 3 * depth * side * side), grid

    def _video_size(self, count: int, size: tuple[int, int]) -> tuple[int, int]:
        video = self._video
        depth, token = video.temporal_patch_size, video.patch_size * video.merge_size
        # Some versions of transformers refuse a side under one token, and others a single frame.
        width, height = (max(side, side * token // min(size)) for side in size)
        budget = video.size["shortest_edge"], video.size["longest_edge"]
        if self._as_a_whole:
            height, width = smart_resize(max(count, depth), height, width, depth, token, *budget)
        else:
            height, width = resize_frame(height, width, token, *budget)
        return width, height
