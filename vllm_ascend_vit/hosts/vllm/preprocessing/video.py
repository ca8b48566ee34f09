"""vLLM's video loaders, given only the pictures that the sampled ones need. OpenCV still decodes them."""

from contextlib import suppress
from contextvars import ContextVar
from io import BytesIO
from typing import Any, NamedTuple

import av
import cv2
import numpy as np

from vllm_ascend_vit.hosts.vllm import probes
from vllm_ascend_vit.hosts.vllm.preprocessing.comparison import Differs
from vllm_ascend_vit.hosts.vllm.preprocessing.deferral import Unrecognised
from vllm_ascend_vit.media.thinning import Irregular, Stream

_LOADERS = ("opencv", "qwen2_vl", "qwen3_vl")
_LOOK = (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_ORIENTATION_META)


class _Video(NamedTuple):
    capture: Any
    fps: float
    stream: Stream


_being_read: ContextVar[_Video | None] = ContextVar("video", default=None)


def _open(data: bytes) -> Any:
    return probes.opencv_loader().open_video_capture(data)


def _regular_video(data: bytes) -> _Video:
    stream, capture = Stream(data), _open(data)
    fps = capture.get(cv2.CAP_PROP_FPS)
    if capture.get(cv2.CAP_PROP_FRAME_COUNT) != stream.frames or not stream.is_steady_at(fps):
        raise Irregular("vLLM may count its pictures otherwise")
    return _Video(capture, fps, stream)


def thinning(base: Any) -> Any:
    class Thinning(base):
        stock = base

        @classmethod
        def load_bytes(cls, data: bytes, *arguments: Any, **options: Any) -> Any:
            """vLLM samples and applies its limits. It is shown one picture: it would decode the last ones to count."""
            video = None
            if not arguments and options.get("backend", "opencv") == "opencv" and not options.get("frame_recovery"):
                with suppress(ValueError, av.FFmpegError):
                    found = _regular_video(data)
                    data, video = found.stream.first_picture(), found
            token = _being_read.set(video)
            try:
                return super().load_bytes(data, *arguments, **options)
            finally:
                _being_read.reset(token)

        @classmethod
        def _prepare_source(cls, source: Any) -> Any:
            if video := _being_read.get():
                source = type(source)(video.stream.frames, video.fps, video.stream.frames / video.fps)
            return super()._prepare_source(source)

        @classmethod
        def read_frames(cls, capture: Any, indices: list[int], *arguments: Any, **options: Any) -> Any:
            def read(capture: Any, indices: list[int]) -> Any:
                return base.read_frames(capture, indices, *arguments, **options)

            if not (video := _being_read.get()):
                return read(capture, indices)
            with suppress(ValueError, IndexError, av.FFmpegError):
                return _read_thinned(video, sorted(set(indices)), read)
            return read(video.capture, indices)

    Thinning.__name__ = base.__name__
    return Thinning


def _read_thinned(video: _Video, wanted: list[int], read: Any) -> tuple[np.ndarray, list[int]]:
    data, kept = video.stream.thinned(wanted)
    capture = _open(data)
    if any(capture.get(name) != video.capture.get(name) for name in _LOOK):
        raise Irregular("it has a form that the copy lacks")
    # With the last one too, which is reached only if the decoder has dropped none.
    places = sorted({*np.searchsorted(kept, wanted).tolist(), len(kept) - 1})
    frames, found = read(capture, places)
    if found != places:
        raise Irregular("a picture did not decode")
    return frames[: len(wanted)], wanted


def adopt_loaders() -> None:
    """Each once it has given exactly its original's result."""
    classes, sample = probes.VIDEO_LOADER_REGISTRY.name2class, _sample()
    if not hasattr(classes["opencv"], "read_frames"):  # as in 0.29
        raise Unrecognised("this vLLM's loaders cannot be given another reader")
    _regular_video(sample)
    for name in classes.keys() & _LOADERS:
        stock = getattr(classes[name], "stock", classes[name])
        ours = thinning(stock)
        (frames, facts), (wanted_frames, wanted_facts) = (one.load_bytes(sample, num_frames=4) for one in (ours, stock))
        if facts != wanted_facts or not np.array_equal(frames, wanted_frames):
            raise Differs("its frames differ from vLLM's")
        classes[name] = ours


def _sample() -> bytes:
    buffer, noise = BytesIO(), np.random.default_rng(0).integers(256, size=(48, 128, 3), dtype=np.uint8)
    with av.open(buffer, "w", "mp4") as file:
        stream = file.add_stream("libx264", 15, {"g": "20", "bf": "3", "b_strategy": "0"}, width=64, height=48)
        for shift in range(30):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(noise[:, shift : shift + 64].copy())))
        file.mux(stream.encode())
    return buffer.getvalue()
