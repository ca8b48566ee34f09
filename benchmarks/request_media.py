"""Seeded files that compress as real ones do."""

from io import BytesIO

import av
import numpy as np
from PIL import Image, ImageDraw


def scene(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    """Smooth shapes, and a camera's grain."""
    shapes = Image.fromarray(rng.integers(8, 248, (height // 40, width // 40, 3), dtype=np.uint8))
    smooth = np.asarray(shapes.resize((width, height), Image.Resampling.BILINEAR))
    return smooth - 6 + rng.integers(13, size=smooth.shape, dtype=np.uint8)


def photo(rng: np.random.Generator, width: int, height: int, kind: str = "jpeg") -> bytes:
    return _saved(Image.fromarray(scene(rng, width, height)), kind)


def page(rng: np.random.Generator, width: int = 1000, height: int = 1414, kind: str = "png") -> bytes:
    return _saved(_writing(rng, width, height), kind)


def _writing(rng: np.random.Generator, width: int, height: int) -> Image.Image:
    paper = Image.new("RGB", (width, height), "white")
    letters = rng.choice(list("etaoinshrdlu   "), (height // 30, width // 10))
    ImageDraw.Draw(paper).text((40, 40), "\n".join(map("".join, letters)), "black", font_size=20)
    return paper


def _saved(picture: Image.Image, kind: str) -> bytes:
    buffer = BytesIO()
    picture.save(buffer, kind, quality=90, compress_level=3)
    return buffer.getvalue()


def film(rng: np.random.Generator, width: int, height: int, seconds: int, codec: str = "libx264") -> bytes:
    """A pan with flickering grain: 30 pictures a second at a streaming bit rate, in the encoder's usual structure."""
    buffer, view = BytesIO(), scene(rng, width + 60 * seconds, height)
    with av.open(buffer, "w", "mp4") as file:
        options = {"preset": "veryfast"} if codec == "libx264" else {"cpu-used": "5"}
        stream = file.add_stream(codec, 30, options, width=width, height=height, bit_rate=3 * width * height)
        grain = rng.integers(3, size=(height + 30, width, 3), dtype=np.uint8)
        for left in range(0, 60 * seconds, 2):
            picture = view[:, left : left + width] + grain[rng.integers(30) :][:height]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        file.mux(stream.encode())
    return buffer.getvalue()
