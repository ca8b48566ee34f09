"""The body of a chat request."""

import base64
import io
import wave
from typing import Any

import numpy as np
from PIL.Image import Image

from vllm_ascend_vit.media.sound import SAMPLE_RATE

MODEL_NAME = "model"

Part = str | Image | list[Image] | np.ndarray
"""Text, a picture, the frames of a video, or int16 sound at SAMPLE_RATE."""


def chat_request(*parts: Part, **options: Any) -> dict[str, Any]:
    """Greedy, unless the options say otherwise."""
    message = {"role": "user", "content": [_content(part) for part in parts]}
    return {"model": MODEL_NAME, "messages": [message], "temperature": 0, "max_tokens": 8} | options


def _content(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, np.ndarray):
        return {"type": "input_audio", "input_audio": {"format": "wav", "data": _base64_wav(part)}}
    if isinstance(part, list):
        frames = ",".join(_base64(frame, "jpeg") for frame in part)
        return {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{frames}"}}
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{_base64(part, 'png')}"}}


def _base64(image: Image, file_format: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, file_format)
    return base64.b64encode(buffer.getvalue()).decode()


def _base64_wav(samples: np.ndarray) -> str:
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, samples.itemsize, SAMPLE_RATE, len(samples), "NONE", ""))
        file.writeframes(samples.tobytes())
    return base64.b64encode(buffer.getvalue()).decode()
