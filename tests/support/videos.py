"""Small videos, written with PyAV."""

import av
import numpy as np
from PIL import Image


def moving_pictures(count, size=(96, 64)):
    """Smooth, and different in every frame, row, column and channel."""
    x, y = np.meshgrid(*(np.linspace(0, 1, side) for side in size))
    for index in range(count):
        channels = [x, y * y, (1 + np.sin(3 * x + 2 * y + index)) / 2]
        yield Image.fromarray((255 * np.stack(channels, -1)).astype(np.uint8))


def write_video(
    path, pictures, *, fps=10, codec="libx264", rotation=0, pixel_aspect=None, pixels="yuv420p", options=None
):
    """`rotation` is in degrees anticlockwise, and is only noted in the file, as a phone does it."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=fps, pix_fmt=pixels)
        if rotation:
            stream.set_display_rotation(rotation)
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        for index, picture in enumerate(pictures):
            if index == 0:
                stream.width, stream.height = picture.size
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
    return path
