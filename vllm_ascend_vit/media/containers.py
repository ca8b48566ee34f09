"""Open a video or sound file with FFmpeg."""

from io import BytesIO
from pathlib import Path
from typing import Any

import av

# Tags need not be UTF-8. PyAV 19 accepts that by itself and has no such argument, but is not built for Python 3.10.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}


def open_container(path: Path, **options: str) -> av.container.InputContainer:
    # An absolute path is never taken for a URL.
    return av.open(str(path.absolute()), "r", options=options, **_ANY_TAGS)


def open_mp4(data: bytes) -> av.container.InputContainer:
    """No other format is tried: a playlist would make FFmpeg fetch what it names."""
    no_decoder = {"codec_whitelist": "none"}  # or it would decode a picture to learn what the header says
    return av.open(BytesIO(data), "r", "mp4", no_decoder, **_ANY_TAGS)
