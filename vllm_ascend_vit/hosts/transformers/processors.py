"""A checkpoint's rules for sampling, resizing and normalising, without torchvision.

transformers' video processor needs torchvision, and all frames at full size at once. So it only says which frames to
take and how large, and Pillow and the image processor's Pillow form do the work.
"""

from typing import Any

import numpy as np
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize as resize_frame
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor, smart_resize
from transformers.video_utils import VideoMetadata

from vllm_ascend_vit.hosts.transformers.config import Model, load_config
from vllm_ascend_vit.media.patches import Processors
from vllm_ascend_vit.models.family import VISION

_FPS = 2  # what Qwen recommends, for the checkpoints that name no rate


class _Qwen3VLVideoRules(Qwen3VLVideoProcessor):
    """The pixel budget is for a whole video."""

    def frames_to_take(self, frames: int, fps: float) -> np.ndarray:
        return self.sample_frames(VideoMetadata(total_num_frames=frames, fps=fps))

    def frame_size(self, count: int, height: int, width: int, token: int) -> tuple[int, int]:
        budget = self.size["shortest_edge"], self.size["longest_edge"]
        return smart_resize(count, height, width, self.temporal_patch_size, token, *budget)


class _Qwen2VLVideoRules(_Qwen3VLVideoRules):
    """The budget is for each frame. transformers' own class is in a module that imports torchvision."""

    image_mean, image_std = OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
    patch_size = 14

    def __init__(self, size: dict[str, int] | None = None, **settings: Any) -> None:
        size = size or {"shortest_edge": 128 * 28**2, "longest_edge": 768 * 28**2}
        older_names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
        budget = {name: settings.pop(older, None) or size[name] for name, older in older_names.items()}
        super().__init__(size=budget, **settings)

    def frames_to_take(self, frames: int, fps: float) -> np.ndarray:
        count = len(super().frames_to_take(frames, fps))
        count -= count % self.temporal_patch_size
        return np.arange(count) * frames // count

    def frame_size(self, count: int, height: int, width: int, token: int) -> tuple[int, int]:
        return resize_frame(height, width, token, self.size["shortest_edge"], self.size["longest_edge"])


_VIDEO_RULES = {"Qwen3VLVideoProcessor": _Qwen3VLVideoRules, "Qwen2VLVideoProcessor": _Qwen2VLVideoRules}


def load_processors(model: Model) -> Processors:
    config = load_config(model)
    config.tower(VISION, model)
    pictures = Qwen2VLImageProcessorPil.from_pretrained(model)
    videos = _VIDEO_RULES[config.kind.video_processor].from_pretrained(model)
    videos.fps = videos.fps or _FPS
    return Processors(pictures, videos)
