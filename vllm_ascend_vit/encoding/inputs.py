"""Which files the arguments of `encode` stand for."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# Used only inside folders. What a file is, is decided by its contents.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".apng", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm"),
    *(
        ".mp4",
        ".m4v",
        ".mov",
        ".3gp",
        ".mkv",
        ".webm",
        ".avi",
        ".mpg",
        ".mpeg",
        ".mts",
        ".m2ts",
        ".flv",
        ".wmv",
        ".ogv",
    ),
}


class Inputs(NamedTuple):
    files: list[str]
    """As typed, each once, in order."""
    skipped: list[str]
    """Found in folders, not hidden, and not named like an image or a video."""


def find_inputs(arguments: Sequence[str]) -> Inputs:
    files: list[str] = []
    skipped: list[str] = []
    for argument in arguments:
        path = Path(argument)
        if not argument or not path.exists():
            raise FileNotFoundError(f"{argument}: no such file or folder")
        if path.is_file():
            files.append(argument)
        elif path.is_dir():
            before = len(files)
            for name in _visible(argument):
                wanted = Path(name).suffix.lower() in SUFFIXES and Path(name).is_file()
                (files if wanted else skipped).append(name)
            if len(files) == before:
                raise ValueError(f"{argument}: the folder holds no image or video")
        else:
            raise ValueError(f"{argument}: a pipe or a device cannot be read twice; save it as a file")
    files = list(dict.fromkeys(files))
    return Inputs(files, sorted(set(skipped) - set(files)))


def _visible(folder: str) -> Iterator[str]:
    """Sorted, so that all machines agree. A link to a folder is listed but not followed."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not entry.name.startswith("."):
            yield from _visible(entry.path) if entry.is_dir(follow_symlinks=False) else [entry.path]
