"""Every orientation of every format is the upright picture, whatever else its metadata says."""

import struct
import zlib
from io import BytesIO
from itertools import product

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from vllm.multimodal.media import ImageMediaIO

from vllm_ascend_vit.media import decoding
from vllm_ascend_vit.media.decoding import open_media
from vllm_ascend_vit.media.files import check_media

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

# Flat squares of 16 pixels, which lossy formats keep. No turn or mirror image is like another.
GREYS = np.kron([[0, 50, 100], [150, 200, 250]], np.ones((16, 16))).astype(np.uint8)
COLOURS = np.stack([GREYS, 255 - GREYS, GREYS // 2], axis=2)

# From the TIFF specification: how an upright picture is stored under each orientation.
STORED = {
    1: lambda x: x,
    2: lambda x: x[:, ::-1],
    3: lambda x: x[::-1, ::-1],
    4: lambda x: x[::-1],
    5: lambda x: x.swapaxes(0, 1),
    6: lambda x: x[:, ::-1].swapaxes(0, 1),
    7: lambda x: x[::-1, ::-1].swapaxes(0, 1),
    8: lambda x: x[::-1].swapaxes(0, 1),
}


def in_mode(mode, orientation=1):
    grey, colours = (np.ascontiguousarray(STORED[orientation](x)) for x in (GREYS, COLOURS))
    if mode == "I;16":
        return Image.fromarray(grey.astype(np.uint16) * 257)
    if mode == "P":
        picture = Image.fromarray(grey)
        picture.putpalette([value for index in range(256) for value in (index, 255 - index, index // 2)])
        return picture
    picture = Image.fromarray(colours).convert(mode, dither=Image.Dither.NONE)
    if mode.endswith("A"):
        picture.putalpha(Image.fromarray(np.where(grey == 100, 0, 255).astype(np.uint8)))
    return picture


def upright(mode):
    wanted = np.array(Image.fromarray(GREYS).convert("RGB") if mode == "I;16" else in_mode(mode).convert("RGB"))
    if mode.endswith("A"):
        wanted[GREYS == 100] = 255
    return wanted


def saved(picture, kind, **options):
    picture.save(buffer := BytesIO(), kind, **options)
    return buffer.getvalue()


def read(data, folder):
    (path := folder / "picture").write_bytes(data)
    return np.asarray(open_media(path).picture())


def assert_same(got, wanted, lossy=False):
    assert got.shape == wanted.shape
    errors = np.abs(got.astype(int) - wanted)
    assert errors[8::16, 8::16].mean() <= 3 if lossy else not errors.any()  # colour bleeds at the squares' edges


TIFF_MODES = ["1", "L", "LA", "P", "I;16", "RGB", "RGBA", "CMYK"]
COMPRESSIONS = ["raw", "packbits", "tiff_lzw", "tiff_adobe_deflate"]
FORMATS = [
    *(("TIFF", mode, {"compression": one}) for mode, one in product(TIFF_MODES, COMPRESSIONS)),
    *(("TIFF", mode, {"big_tiff": True}) for mode in ("L", "RGB")),
    ("TIFF", "1", {"compression": "group4"}),
    ("TIFF", "RGB", {"compression": "jpeg", "quality": 95}),
    *(("PNG", mode, {"compress_level": level}) for mode, level in product(TIFF_MODES[:-1], (0, 6))),
    *(("JPEG", mode, {"quality": 95, "progressive": one}) for mode, one in product(("L", "RGB", "CMYK"), (0, 1))),
    *(("WEBP", mode, one) for mode, one in product(("RGB", "RGBA"), ({"lossless": True}, {"quality": 95}))),
    *(("AVIF", mode, {"quality": 95, "speed": 10}) for mode in ("L", "RGB", "RGBA")),
]


@pytest.mark.parametrize(("kind", "mode", "options"), FORMATS, ids=str)
def test_every_orientation_is_upright_and_as_in_vllm(kind, mode, options, tmp_path):
    for orientation in STORED:
        exif = Image.Exif()
        exif[274] = orientation
        data = saved(in_mode(mode, orientation), kind, exif=exif, **options)
        ours = read(data, tmp_path)
        assert_same(ours, upright(mode), lossy="quality" in options)
        if mode != "I;16":  # vLLM clips these to white
            assert_same(ours, np.asarray(ImageMediaIO().load_bytes(data).media))


BYTE, TEXT, SHORT, LONG, FRACTION, OPAQUE, DOUBLE = 1, 2, 3, 4, 5, 7, 12
WRONG = [
    (TEXT, 3, b"72\0"),
    (TEXT, 2, b"7\0"),
    (BYTE, 1, b"\7"),
    (OPAQUE, 5, b"hello"),
    (SHORT, 3, bytes(range(6))),
    (LONG, 1, b"\xff" * 4),
    (FRACTION, 1, bytes(8)),
    (DOUBLE, 1, struct.pack("<d", -1.5)),
]
# Make, the resolutions and their unit, date, XMP, Photoshop's, the EXIF directory, ICC, the GPS directory.
DESCRIPTIONS = [271, 282, 283, 296, 306, 700, 34377, 34665, 34675, 34853]


def short(value):
    return SHORT, 1, struct.pack("<H", value)


def tiff(tags, pixels=b""):
    """From each tag's type, count and bytes. Pillow would not write a wrong type. The pixels start at byte 8."""
    start = 8 + len(pixels)
    entries, heap = b"", b""
    for tag, (kind, count, value) in sorted(tags.items()):
        if len(value) > 4:
            value, heap = struct.pack("<I", start + 6 + 12 * len(tags) + len(heap)), heap + value
        entries += struct.pack("<HHI4s", tag, kind, count, value)
    return b"II*\0" + struct.pack("<I", start) + pixels + struct.pack("<H", len(tags)) + entries + bytes(4) + heap


def grey_tiff(pixels, shape, bits=8, more=()):
    layout = {256: shape[1], 257: shape[0], 258: bits, 259: 1, 262: 1, 273: 8, 278: shape[0], 279: len(pixels)}
    return tiff({tag: short(value) for tag, value in layout.items()} | dict(more), pixels)


def with_tags(kind, tags):
    """A picture that is stored under orientation 6."""
    picture, exif = in_mode("L", 6), b"Exif\0\0" + tiff(tags)
    if kind == "TIFF":
        return grey_tiff(picture.tobytes(), picture.size[::-1], more=tags)
    if kind == "deflated TIFF":
        return grey_tiff(zlib.compress(picture.tobytes()), picture.size[::-1], more=tags | {259: short(8)})
    if kind == "AVIF":  # Pillow moves the orientation into the container and writes the rest anew, so leave room
        room = Image.Exif()
        room.update({274: 6, 270: "x" * len(exif)})
        data = saved(picture, kind, exif=room, quality=95, speed=10)
        start, block = data.index(b"MM\0*"), tiff({tag: value for tag, value in tags.items() if tag != 274})
        return data[:start] + block + data[start + len(block) :]
    return saved(picture, kind, exif=exif, quality=95)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "deflated TIFF"])
def test_a_description_of_the_wrong_type_costs_neither_picture_nor_orientation(kind, tmp_path):
    sound = {274: short(6), 282: short(72), 283: short(72), 296: short(3)}
    wanted = read(with_tags(kind, sound), tmp_path)
    assert_same(wanted, upright("L"), lossy=True)
    for tag, value in product(DESCRIPTIONS, WRONG):
        assert np.array_equal(read(with_tags(kind, sound | {tag: value}), tmp_path), wanted), (tag, value)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_an_orientation_that_is_none_leaves_the_picture_as_stored(kind, tmp_path):
    for value in [*WRONG, short(0), short(9)]:
        assert_same(read(with_tags(kind, {274: value}), tmp_path), STORED[6](upright("L")), lossy=True)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_that_is_no_exif(kind, tmp_path):
    for junk in (b"Exif\0\0nonsense", b"Exif\0\0II*\0", b"Exif\0\0II*\0\xff\xff\xff\x7f"):
        assert_same(read(saved(in_mode("L"), kind, exif=junk, quality=95), tmp_path), upright("L"), lossy=True)


@pytest.mark.parametrize("name", [b"pHYs", b"gAMA", b"sRGB", b"iCCP"])
def test_a_png_chunk_of_the_wrong_size(name, tmp_path):
    PngImagePlugin.putchunk(chunk := BytesIO(), name, b"")
    data = saved(in_mode("P", 6), "PNG", exif=tiff({274: short(6)}))
    assert_same(read(data[:33] + chunk.getvalue() + data[33:], tmp_path), upright("P"))


def test_a_tiff_is_scaled_by_its_stated_depth_and_white(tmp_path):
    bits = np.unpackbits((GREYS.astype(np.uint16) * 257).astype(">u2")[..., None].view(np.uint8), axis=2)
    twelve = grey_tiff(np.packbits(bits[..., :12]).tobytes(), GREYS.shape, bits=12)
    assert_same(read(twelve, tmp_path), upright("I;16"))
    white_is_zero = grey_tiff(np.packbits(1 - bits).tobytes(), GREYS.shape, bits=16, more={262: short(0)})
    assert_same(read(white_is_zero, tmp_path), upright("I;16"))


@pytest.mark.parametrize("failure", [TypeError, KeyError, ZeroDivisionError, MemoryError])
def test_any_failure_names_the_file(failure, tmp_path, monkeypatch):
    def fail(*_):
        raise failure

    monkeypatch.setattr(decoding, "_require_size", fail)
    in_mode("L").save(tmp_path / "a.png")
    with pytest.raises(ValueError, match=r"a\.png: "):
        check_media(tmp_path / "a.png")
