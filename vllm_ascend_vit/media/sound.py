"""From a sound file to its samples."""

from itertools import chain
from pathlib import Path

import av
import numpy as np

from vllm_ascend_vit.media.containers import open_container
from vllm_ascend_vit.media.decoding import naming

SAMPLE_RATE = 16_000
MAX_SECONDS = 3600

# No playlists, or other formats that name other files.
_FORMATS = "wav,flac,mp3,ogg,aac,aiff,mov,matroska"


def _open(path: Path) -> av.container.InputContainer:
    return open_container(path, format_whitelist=_FORMATS)


def is_only_sound(path: Path) -> bool:
    try:
        with _open(path) as container:
            moving = [
                one for one in container.streams.video if not one.disposition & av.stream.Disposition.attached_pic
            ]
            return bool(container.streams.audio) and not moving
    except av.FFmpegError:
        return False


def load_sound(path: Path) -> np.ndarray:
    """In mono, at SAMPLE_RATE. A ValueError names the file and the cause."""
    with naming(path):
        return _samples(path)


def _samples(path: Path) -> np.ndarray:
    resampler = av.AudioResampler(format="fltp", rate=SAMPLE_RATE)
    pieces: list[np.ndarray] = []
    samples = 0
    try:
        with _open(path) as container:
            if not container.streams.audio:
                raise ValueError("it has no sound")
            for frame in chain(container.decode(audio=0), [None]):
                for piece in resampler.resample(frame):
                    pieces.append(piece.to_ndarray().mean(axis=0))  # FFmpeg's own downmix would be 3 dB louder
                    samples += piece.samples
                if max(samples / SAMPLE_RATE, (container.duration or 0) / av.time_base) > MAX_SECONDS:
                    raise ValueError(f"it is longer than the limit of {MAX_SECONDS:,} seconds")
    except av.FFmpegError:
        raise ValueError("it is damaged, or not sound in a supported format") from None
    if samples < SAMPLE_RATE // 10:
        raise ValueError("it is shorter than a tenth of a second")
    return np.concatenate(pieces)
