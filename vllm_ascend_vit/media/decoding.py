"""Open an image or a video, whatever its name, as the RGB pictures that a person would see."""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError

from vllm_ascend_vit.media.containers import open_container
from vllm_ascend_vit.media.metadata import without_metadata

MAX_PIXELS = 120_000_000  # of an image, or of one frame
MAX_FRAMES = 1_000_000

# Both lists leave out formats that run other programs or name other files, such as PostScript and playlists.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_VIDEO_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg"
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")  # in the others, further pictures are pages or previews
_DEFAULT_DELAY_MS = 100  # how long browsers show a frame that has no delay
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Ours is the limit, and it gives an error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class Still:
    """An image, not yet decoded."""

    path: Path

    def picture(self) -> Image.Image:
        with _image(self.path, decode=True) as image:
            return _as_seen(image)


@dataclass(frozen=True)
class Clip:
    """A video or an animation, not yet decoded."""

    frames: int
    fps: float
    size: tuple[int, int]
    """Width and height as shown."""
    pictures: Callable[[Collection[int]], Iterator[Image.Image]]
    """Decodes the frames with these indices, one at a time. They still have to be stretched to `size`."""


class FewerFrames(ValueError):
    """A video has packets that give no picture, as one does that was cut between key frames."""

    def __init__(self, frames: int) -> None:
        super().__init__(f"only {frames} of its frames can be decoded")
        self.frames = frames


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turns any failure into a ValueError that names the file. A decoder can fail in any way on a damaged one."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except MemoryError as error:
        raise ValueError(f"{path}: there is not enough memory to decode it") from error
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"it is truncated or damaged: {error}"
        raise ValueError(f"{path}: {cause}") from error


def open_media(path: Path) -> Still | Clip:
    """Refuses what is past a limit before decoding any of it."""
    if not path.stat().st_size:
        raise ValueError("the file is empty")
    try:
        with _image(path) as image:
            _require_size(*image.size)
            if image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False):
                return _animation(path, image)
            return Still(path)
    except UnidentifiedImageError:
        return _video(path)
    except Image.DecompressionBombError:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None


@contextmanager
def _image(path: Path, decode: bool = False) -> Iterator[Image.Image]:
    def read(source: BinaryIO) -> Image.Image:
        image = Image.open(source, formats=_IMAGE_FORMATS)
        if decode:
            image.load()
        return image

    # Given a path, Pillow maps an uncompressed TIFF into memory with the width that it has once turned.
    with path.open("rb") as file:
        try:
            image = read(file)
        except (Image.DecompressionBombError, MemoryError):
            raise
        except Exception:
            if (bare := without_metadata(file)) is None:
                raise
            image = read(BytesIO(bare))
        with image:
            yield image


def _require_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width}x{height} is more than the limit of {MAX_PIXELS:,} pixels")


def _require_length(frames: int) -> None:
    if frames > MAX_FRAMES:
        raise ValueError(f"it has more than the limit of {MAX_FRAMES:,} frames")


def _as_seen(image: Image.Image) -> Image.Image:
    image.load()  # turns a TIFF, and takes its orientation away
    turn = None
    # Not `exif_transpose`, which also writes all other tags anew, and fails at one of a wrong type.
    with suppress(Exception):
        turn = _TO_UPRIGHT.get(image.getexif()[ExifTags.Base.Orientation])
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise ValueError("its pixels are floats or signed or 32-bit integers, with no set white; use 8 or 16 bits")
        tags = getattr(image, "tag_v2", {})  # Pillow neither scales nor inverts a TIFF of more than 8 bits
        grey = values >> (min(tags.get(ExifTags.Base.BitsPerSample, [16])[0], 16) - 8)
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
            grey = 255 - grey
        image = Image.fromarray(np.where(values == image.info.get("transparency", -1), 255, grey).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB") if turn is None else image.convert("RGB").transpose(turn)


def _animation(path: Path, image: Any) -> Clip:
    _require_length(image.n_frames)
    milliseconds = 0
    for frame in ImageSequence.Iterator(image):
        _require_size(*frame.size)  # a GIF may grow
        frame.load()  # WebP tells a frame's delay only then
        milliseconds += frame.info.get("duration") or _DEFAULT_DELAY_MS
    fps = 1000 * image.n_frames / milliseconds
    return Clip(image.n_frames, fps, _as_seen(image).size, partial(_animation_pictures, path))


def _animation_pictures(path: Path, indices: Collection[int]) -> Iterator[Image.Image]:
    with _image(path) as image:
        for index in sorted(indices):
            image.seek(index)
            yield _as_seen(image)


@contextmanager
def _video_stream(path: Path) -> Iterator[Any]:
    try:
        # Opening would decode a frame, but for skip_frame.
        container = open_container(path, format_whitelist=_VIDEO_FORMATS, skip_frame="all")
    except av.FFmpegError:
        raise ValueError("it is truncated, or not an image or a video in a supported format") from None
    with container:
        # FFmpeg would show one tile of the photo.
        if "mif1" in container.metadata.get("compatible_brands", ""):
            raise ValueError("HEIC photos are not supported; convert it to JPEG")
        streams = [one for one in container.streams.video if not one.disposition & av.stream.Disposition.attached_pic]
        if not streams or streams[0].codec_context is None:
            raise ValueError("it has no video track that can be decoded")
        streams[0].codec_context.options = {"max_pixels": str(MAX_PIXELS)}  # the size may change in mid-stream
        try:
            yield streams[0]
        except av.FFmpegError as error:
            raise ValueError(f"it is truncated or damaged: {error.strerror}") from None


def _video(path: Path) -> Clip:
    with _video_stream(path) as stream:
        _require_size(stream.codec_context.width, stream.codec_context.height)
        _require_length(stream.frames)
        frames, seconds = _measure(stream)
    with _video_stream(path) as stream:
        first = next(stream.container.decode(stream), None)
        if first is None:
            raise FewerFrames(0)
        size = round(first.width * (stream.sample_aspect_ratio or 1)), first.height
        fps = frames / seconds if seconds else float(stream.guessed_rate or 1)
    return Clip(frames, fps, size[::-1] if first.rotation % 180 == 90 else size, partial(_video_pictures, path))


def _measure(stream: Any) -> tuple[int, float]:
    """Frames and seconds, from the packets: many containers state neither, and a truncated file states too much."""
    container, frames = stream.container, 0
    start, end, end_of_any = float("inf"), float("-inf"), 0.0
    for packet in container.demux():
        if not packet.size:
            continue
        time = packet.dts if packet.pts is None else packet.pts
        begins, ends = (float(((time or 0) + more) * packet.time_base) for more in (0, packet.duration or 0))
        end_of_any = max(end_of_any, ends)
        if packet.stream is stream and not packet.is_discard:
            if packet.is_corrupt:
                raise ValueError(f"it is truncated or damaged at frame {frames}")
            frames += 1
            _require_length(frames)
            if time is not None:
                start, end = min(start, begins), max(end, ends)
    stated = (container.duration or 0) / av.time_base
    if end_of_any < stated - 1:
        raise ValueError(f"it is truncated: it ends after {end_of_any:.1f} of its {stated:.1f} seconds")
    # Where the stated rate fits the clock it is exact, and the clock is rounded.
    seconds, rate = max(end - start, 0), stream.average_rate
    return frames, float(frames / rate) if rate and abs(seconds * rate - frames) <= 1 else seconds


def _video_pictures(path: Path, indices: Collection[int]) -> Iterator[Image.Image]:
    wanted, decoded, rotation = set(indices), 0, 0
    with _video_stream(path) as stream:
        stream.codec_context.thread_type = "AUTO"
        for frame in islice(stream.container.decode(stream), max(wanted) + 1):
            rotation = frame.rotation or rotation  # some streams give it with the first frame only
            if decoded in wanted:
                yield frame.to_image().rotate(rotation, expand=True)
            decoded += 1
    if decoded <= max(wanted):
        raise FewerFrames(decoded)
