"""Take a picture's descriptions out of its file. Pillow parses some as it opens one, and gives up at a wrong type."""

import re
import struct
from collections.abc import Container
from contextlib import suppress
from typing import BinaryIO

_ORIENTATION = 274

_TIFF = rb"II[*+]\0|MM\0[*+]"
_HOLDS_EXIF = rb"\xff\xd8\xff|....ftypavi[fs]"  # JPEG and AVIF
_EXIF = rb"(?:Exif|\0\0)\0\0(?=II\*\0|MM\0\*)"
_PNG = b"\x89PNG\r\n\x1a\n"

# What the pixels depend on: size, layout, strips and tiles, compression, palette and colour space.
_PIXEL_TAGS = {*range(256, 260), 262, 266, 273, _ORIENTATION, 277, 278, 279, 284, 292, 293, 317, 320, *range(322, 326)}
_PIXEL_TAGS |= {338, 339, 347, *range(512, 533)}
_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT", b"eXIf"}


def without_metadata(file: BinaryIO) -> bytearray | None:
    """The file with only its pixels and orientation, or None if we cannot make that of it."""
    file.seek(0)
    head = file.read(12)
    with suppress(struct.error, OverflowError):
        if head.startswith(_PNG):
            return _keep_chunks(head + file.read())
        if re.match(_TIFF, head):
            return _keep_tags(bytearray(head + file.read()), 0, _PIXEL_TAGS)
        if re.match(_HOLDS_EXIF, head, re.DOTALL) and (exif := re.search(_EXIF, data := head + file.read())):
            return _keep_tags(bytearray(data), exif.end(), {_ORIENTATION})
    return None


def _keep_chunks(data: bytes) -> bytearray:
    kept, start = bytearray(_PNG), len(_PNG)
    while start < len(data) and not kept[-8:].startswith(b"IEND"):
        length, name = struct.unpack_from(">I4s", data, start)
        if name in _PIXEL_CHUNKS:
            kept += data[start : start + length + 12]
        start += length + 12
    return kept


def _keep_tags(data: bytearray, start: int, tags: Container[int]) -> bytearray:
    """Rewrite the first directory of the TIFF structure at `start`, which EXIF is too. Nothing else moves."""
    order = "<" if data[start] == ord("I") else ">"
    is_big = ord("+") in data[start : start + 4]
    offset, count = (struct.Struct(order + code) for code in ("QQ" if is_big else "IH"))
    entry = struct.Struct(f"{order}H{2 + 2 * offset.size}s")
    directory = start + offset.unpack_from(data, start + offset.size)[0]
    places = range(count.unpack_from(data, directory)[0])
    entries = (entry.unpack_from(data, directory + count.size + place * entry.size) for place in places)
    kept = [entry.pack(tag, rest) for tag, rest in entries if tag in tags]
    rewritten = count.pack(len(kept)) + b"".join(kept) + offset.pack(0)
    data[directory : directory + len(rewritten)] = rewritten
    return data
