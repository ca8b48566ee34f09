"""Files become the picture that a person sees, patched as transformers' own processors patch it."""

import io
import re
import struct
import wave
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor
from transformers.video_utils import load_video

from tests.support.files import read_media
from tests.support.tables import READER
from tests.support.videos import moving_pictures, write_video
from vllm_ascend_vit.hosts.transformers.processors import load_processors
from vllm_ascend_vit.media import decoding
from vllm_ascend_vit.media.files import check_media, load_media

LEVEL = 2 / 255  # one step of an 8-bit channel, once normalised
(PICTURE,) = moving_pictures(1)
GREY = PICTURE.convert("L")
Turn = Image.Transpose


@pytest.fixture(scope="module")
def processors():
    return load_processors(READER)


@pytest.fixture(scope="module")
def stock():
    return AutoProcessor.from_pretrained(READER)


def assert_same(got, wanted, mean_levels=None):
    """To the rounding of two resizing passes; for a lossy file, to `mean_levels` on average."""
    (pixels, grid), (wanted_pixels, wanted_grid) = got, wanted
    assert grid.tolist() == wanted_grid.tolist()
    assert (pixels.dtype, pixels.shape) == (torch.float32, wanted_pixels.shape)
    levels = (pixels - wanted_pixels).abs() / LEVEL
    assert levels.mean() < mean_levels if mean_levels else levels.max() < 2.01


def as_image(stock, picture):
    return stock.image_processor(images=[picture.convert("RGB")], return_tensors="pt").values()


def as_video(stock, pictures, fps):
    frames = np.stack([np.asarray(picture) for picture in pictures])
    metadata = [{"total_num_frames": len(frames), "fps": fps}]
    output = stock.video_processor(videos=[frames], video_metadata=metadata, return_tensors="pt")
    return output["pixel_values_videos"], output["video_grid_thw"]


def with_white_corner(picture):
    picture = picture.convert("RGB")
    picture.paste("white", (0, 0, 40, 20))
    return picture


def with_corner(picture, colour):
    picture = picture.copy()
    picture.paste(colour, (0, 0, 40, 20))
    return picture


PALETTE = PICTURE.quantize(200)
SIXTEEN_BIT = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
# name: what is saved, how, and what a person sees
LOSSLESS = {
    "plain.bmp": (PICTURE, {}, PICTURE),
    "plain.tiff": (PICTURE, {}, PICTURE),
    "plain.webp": (PICTURE, {"lossless": True}, PICTURE),
    "pages.tiff": (PICTURE, {"save_all": True, "append_images": [GREY]}, PICTURE),
    "really a png.mp4": (PICTURE, {"format": "png"}, PICTURE),
    "café über 图.png": (PICTURE, {}, PICTURE),
    "grey.png": (GREY, {}, GREY),
    "one bit.png": (PICTURE.convert("1"), {}, PICTURE.convert("1")),
    "palette.gif": (PALETTE, {}, PALETTE),
    "16.png": (SIXTEEN_BIT, {}, GREY),
    "16.tiff": (SIXTEEN_BIT, {}, GREY),
    "16.pgm": (SIXTEEN_BIT, {}, GREY),
    "cmyk.tiff": (PICTURE.convert("CMYK"), {}, PICTURE),
    "alpha.png": (with_corner(PICTURE.convert("RGBA"), (9, 9, 9, 0)), {}, with_white_corner(PICTURE)),
    "grey alpha.png": (with_corner(GREY.convert("LA"), (9, 0)), {}, with_white_corner(GREY)),
    "palette alpha.gif": (with_corner(PALETTE, 255), {"transparency": 255}, with_white_corner(PALETTE)),
    "colour key.png": (with_corner(PICTURE, (1, 2, 3)), {"transparency": (1, 2, 3)}, with_white_corner(PICTURE)),
    "half alpha.png": (Image.new("RGBA", (64, 64), (0, 0, 0, 128)), {}, Image.new("L", (64, 64), 127)),
}


@pytest.mark.parametrize("name", LOSSLESS)
def test_an_image_is_what_a_person_sees(name, tmp_path, processors, stock):
    saved, options, seen = LOSSLESS[name]
    saved.save(tmp_path / name, **options)
    assert_same(read_media(tmp_path / name, processors), as_image(stock, seen))


@pytest.mark.parametrize(("name", "mode"), [("PHOTO.JPG", "RGB"), ("print.jpg", "CMYK"), ("photo.avif", "RGB")])
def test_a_lossy_image(name, mode, tmp_path, processors, stock):
    PICTURE.convert(mode).save(tmp_path / name, quality=95)
    assert_same(read_media(tmp_path / name, processors), as_image(stock, PICTURE), mean_levels=2)


@pytest.mark.parametrize("size", [(31, 639), (1, 1), (150, 1), (1001, 777)])
def test_any_size_gives_at_least_one_token_a_side(size, tmp_path, processors, stock):
    (picture,) = moving_pictures(1, size)
    picture.save(path := tmp_path / "picture.png")
    pixels, grid = read_media(path, processors)
    assert grid[0, 1:].min() >= 2
    assert_same((pixels, grid), as_image(stock, picture))


def test_a_thin_image_under_a_small_pixel_budget(tmp_path):
    small = load_processors(READER)
    small.pictures.size["longest_edge"] = 64 * 64
    Image.new("RGB", (31, 639)).save(path := tmp_path / "thin.png")
    assert read_media(path, small)[1].tolist() == [[1, 18, 2]]


@pytest.mark.parametrize(
    ("name", "codec", "frames", "size"),
    [
        ("odd sample.mp4", "libx264", 36, (100, 70)),
        ("over the pixel budget.mov", "libx264", 60, (320, 240)),
        ("three frames.avi", "mpeg4", 3, (96, 64)),
    ],
)
def test_a_video_matches_transformers_own_loading(name, codec, frames, size, tmp_path, processors, stock):
    path = write_video(tmp_path / name, moving_pictures(frames, size), codec=codec)
    decoded, metadata = load_video(str(path), backend="pyav")
    assert_same(read_media(path, processors), as_video(stock, decoded, metadata.fps))


@pytest.mark.parametrize(("name", "codec"), [("a.webm", "libvpx"), ("a.mkv", "libx264"), ("a.ts", "libx264")])
def test_a_container_that_states_no_frame_count(name, codec, tmp_path, processors, stock):
    path = write_video(tmp_path / name, moving_pictures(90), fps=30, codec=codec)
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 0
        decoded = [frame.to_image() for frame in container.decode(video=0)]
    assert_same(read_media(path, processors), as_video(stock, decoded, 30))
    assert load_media(path, processors).sampled_fps == pytest.approx(5 / (89 / 30))


@pytest.mark.parametrize(
    ("rotation", "stored_as"), [(-90, Turn.ROTATE_90), (90, Turn.ROTATE_270), (180, Turn.ROTATE_180)]
)
def test_a_phone_video_is_turned_upright(rotation, stored_as, tmp_path, processors, stock):
    stored = (picture.transpose(stored_as) for picture in moving_pictures(4))
    path = write_video(tmp_path / "IMG_0001.MOV", stored, rotation=rotation)
    assert_same(read_media(path, processors), as_video(stock, moving_pictures(4), 10), mean_levels=6)


def test_wide_pixels_are_stretched(tmp_path, processors, stock):
    path = write_video(tmp_path / "dvd.mp4", moving_pictures(4, (64, 64)), pixel_aspect=Fraction(2))
    assert_same(read_media(path, processors), as_video(stock, moving_pictures(4, (128, 64)), 10), mean_levels=6)


def test_a_video_of_one_tiny_frame(tmp_path, processors):
    path = write_video(tmp_path / "tiny.mp4", moving_pictures(1, (16, 16)))
    assert read_media(path, processors)[1].tolist() == [[1, 4, 4]]


def test_a_video_cut_between_key_frames_gives_the_frames_that_play(tmp_path, processors, stock):
    whole = write_video(tmp_path / "whole.mkv", moving_pictures(300))
    with av.open(str(whole)) as source, av.open(str(path := tmp_path / "cut.mkv"), "w") as cut:
        stream = cut.add_stream_from_template(source.streams.video[0])
        for packet in list(source.demux())[5:-1]:
            packet.stream = stream
            cut.mux(packet)
    with av.open(str(path)) as container:
        decoded = [frame.to_image() for frame in container.decode(video=0)]
    assert len(decoded) < 295
    assert_same(read_media(path, processors), as_video(stock, decoded, 10))


@pytest.mark.parametrize(("suffix", "options"), [("gif", {}), ("png", {}), ("webp", {"lossless": True})])
def test_an_animation_is_a_video(suffix, options, tmp_path, processors, stock):
    pictures = [picture.quantize(64).convert("RGB") for picture in moving_pictures(12)]
    path = tmp_path / f"animation.{suffix}"
    pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=250, **options)
    assert_same(read_media(path, processors), as_video(stock, pictures, 4))


def image_bytes(file_format, picture=PICTURE):
    picture.save(buffer := io.BytesIO(), file_format)
    return buffer.getvalue()


def png_that_claims(width, height):
    """Decoding it would fail in another way."""
    data = image_bytes("png")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def first_part(data):
    return data[: len(data) * 2 // 3]


def sound():
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    return buffer.getvalue()


REFUSED_ON_SIGHT = {
    "empty.png": (b"", "the file is empty"),
    "page.jpg": (b"<html>Not found</html>", "not an image or a video"),
    "notes.txt": (b"FFmpeg can play text as a video.\n" * 200, "not an image or a video"),
    "sound.wav": (sound(), "not an image or a video"),
    "large.png": (png_that_claims(11_000, 11_000), "11000x11000 is more than the limit of 120,000,000 pixels"),
    "huge.png": (png_that_claims(90_000, 90_000), "more than the limit of 120,000,000 pixels"),
}
REFUSED = REFUSED_ON_SIGHT | {
    **{
        f"cut.{kind}": (first_part(image_bytes(kind)), "it is truncated")
        for kind in ("png", "jpeg", "bmp", "gif", "webp", "tiff", "avif")
    },
    "line.png": (image_bytes("png", Image.new("RGB", (1, 639))), "aspect ratio must be smaller than 200, got 639"),
    "depth.tiff": (image_bytes("tiff", PICTURE.convert("F")), "floats"),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_named_with_the_cause(name, tmp_path, processors):
    data, cause = REFUSED[name]
    (path := tmp_path / name).write_bytes(data)
    message = f"^{re.escape(str(path))}: .*{cause}"
    with pytest.raises(ValueError, match=message):
        read_media(path, processors)
    if name in REFUSED_ON_SIGHT:
        with pytest.raises(ValueError, match=message):
            check_media(path)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", None), ("streaming.mp4", {"movflags": "faststart"}), ("a.mkv", None), ("a.avi", None)],
)
def test_a_truncated_video_is_refused(name, options, tmp_path):
    path = write_video(tmp_path / name, moving_pictures(100), options=options)
    path.write_bytes(first_part(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{name}: it is truncated"):
        check_media(path)


def test_a_heic_photo_is_not_taken_for_a_video(tmp_path):
    path = write_video(tmp_path / "a.mp4", moving_pictures(1))
    path.write_bytes(path.read_bytes().replace(b"iso2", b"mif1", 1))
    with pytest.raises(ValueError, match="HEIC photos are not supported"):
        check_media(path)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.gif"])
@pytest.mark.parametrize(("limit", "needed"), [("MAX_FRAMES", 6), ("MAX_PIXELS", 96 * 64)])
def test_the_limits_hold_for_videos(name, limit, needed, tmp_path, monkeypatch):
    path = tmp_path / name
    if name.endswith("gif"):
        PICTURE.save(path, save_all=True, append_images=list(moving_pictures(6))[1:])
    else:
        write_video(path, moving_pictures(6))
    monkeypatch.setattr(decoding, limit, needed - 1)
    with pytest.raises(ValueError, match=f"more than the limit of {needed - 1:,}"):
        check_media(path)
    monkeypatch.setattr(decoding, limit, needed * 2)
    check_media(path)


def test_a_playlist_is_not_followed(tmp_path):
    write_video(tmp_path / "other.mp4", moving_pictures(4))
    (path := tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with av.open(str(path)) as unguarded:
        assert unguarded.streams.video
    with pytest.raises(ValueError, match="not an image or a video"):
        check_media(path)


def test_a_video_whose_title_is_not_utf_8(tmp_path, processors):
    plain = write_video(tmp_path / "plain.avi", moving_pictures(3), codec="mpeg4")
    data = plain.read_bytes()
    assert b"ISFT" in data
    # The tag that names the muxer becomes a title in Latin-1.
    (tagged := tmp_path / "tagged.avi").write_bytes(data.replace(b"ISFT", b"INAM").replace(b"Lavf", b"caf\xe9"))
    assert torch.equal(read_media(tagged, processors)[0], read_media(plain, processors)[0])
