"""Our video loaders beside vLLM's: the same frames and facts, from fewer decoded pictures."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
import vllm
from hypothesis import strategies as st
from vllm import envs
from vllm.multimodal.media import ImageMediaIO, VideoMediaIO
from vllm.multimodal.video import VIDEO_LOADER_REGISTRY

from tests.support.properties import seeded
from vllm_ascend_vit.hosts.vllm.preprocessing import video
from vllm_ascend_vit.media.thinning import Irregular, Stream

NOISE = np.random.default_rng(0).integers(256, size=(64, 400, 3), dtype=np.uint8)


def film(count=60, codec="libx264", rate=30, form="mp4", rotation=0, times=None, pixels="yuv420p", **tuning):
    buffer = io.BytesIO()
    tuning = ":".join(f"{name.replace('_', '-')}={value}" for name, value in tuning.items())
    options = {"libx264": {"x264-params": tuning}, "libx265": {"x265-params": f"log-level=none:pools=none:{tuning}"}}
    with av.open(buffer, "w", form) as file:
        stream = file.add_stream(codec, rate, options.get(codec), width=96, height=64, pix_fmt=pixels)
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(count):
            frame = av.VideoFrame.from_ndarray(NOISE[:, 2 * index : 2 * index + 96].copy())
            frame.pts = times[index] if times else index
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return buffer.getvalue()


@pytest.fixture(scope="module")
def loaders():
    if vllm.__version__.startswith("0.29."):
        pytest.skip("its video decoding stays its own")
    video.adopt_loaders()
    return [one for one in VIDEO_LOADER_REGISTRY.name2class.values() if hasattr(one, "stock")]


@pytest.fixture
def thinned(monkeypatch):
    """One entry for each video whose frames came from a thinned stream."""
    read, results = video._read_thinned, []
    monkeypatch.setattr(video, "_read_thinned", lambda *arguments: results.append(read(*arguments)) or results[-1])
    return results


def assert_same(loader, data, **options):
    def outcome(one):
        try:
            frames, facts = one.load_bytes(data, **options)
        except Exception as error:
            return repr(error)
        return frames.shape, frames.tobytes(), facts

    assert outcome(loader) == outcome(loader.stock)


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@seeded(30)
def test_any_structure_and_sampling(loaders, thinned, codec, data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    tuning = {"keyint": one_of(250, 1, 7, 24), "bframes": one_of(3, 0, 8), "b_adapt": one_of(0, 1), "ref": one_of(3, 1)}
    tuning |= {"open_gop": one_of(0, 1), "colormatrix": one_of("bt709", "smpte170m")}
    if codec == "libx264":
        tuning |= {"b_pyramid": one_of("normal", "none"), "slices": one_of(1, 2), "fullrange": one_of("off", "on")}
    elif tuning["bframes"] == 3 and tuning["keyint"] > 1:
        tuning["temporal_layers"] = one_of(0, 2)
    shown = {
        "rate": one_of(30, 12, Fraction(30000, 1001)),
        "rotation": one_of(0, 90, 180),
        "form": one_of("mp4", "mov"),
    }
    file = film(data.draw(st.integers(2, 70)), codec, pixels=one_of("yuv420p", "yuv420p10le"), **shown, **tuning)
    thinned.clear()
    assert_same(one_of(*loaders), file, **one_of({"num_frames": 32}, {"num_frames": 3}, {"fps": 2}, {"fps": 9}))
    assert len(thinned) == 1


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_only_what_the_wanted_pictures_need_is_kept(codec):
    """Two runs of I B B P B B P B B P, in which nothing refers to a B."""
    fixed = {"keyint": 10, "min_keyint": 10, "scenecut": 0, "bframes": 2, "b_adapt": 0, "b_pyramid": 0, "open_gop": 0}
    stream = Stream(film(20, codec, **fixed))
    assert stream.thinned([4, 13])[1] == [0, 3, 4, 6, 10, 13]
    assert stream.thinned([19])[1] == [0, 10, 13, 16, 19]


IRREGULAR = {
    "Matroska": lambda: film(form="matroska"),
    "VP9": lambda: film(12, "libvpx-vp9"),
    "one picture": lambda: film(1),
    "an uneven pace": lambda: film(times=[*range(30), *range(60, 120, 2)]),
    "a late start": lambda: film(times=range(45, 105)),
    "hidden first pictures": lambda: film(times=range(-5, 55)),
    "cut short": lambda: film()[:-2000],
    "no video at all": lambda: b"\0\0\0\x18ftypisom" + bytes(100),
    "nothing": bytes,
}


@pytest.mark.parametrize("kind", IRREGULAR)
def test_an_irregular_file_is_left_to_vllm(loaders, thinned, kind):
    for loader in loaders:
        assert_same(loader, IRREGULAR[kind](), num_frames=8)
    assert not thinned


def test_if_the_thinned_stream_loses_a_picture_the_whole_is_read(loaders, thinned, monkeypatch):
    mux = Stream._mux
    monkeypatch.setattr(Stream, "_mux", lambda self, pictures: mux(self, pictures[:-1] or pictures))
    assert_same(loaders[0], film(), num_frames=8)
    assert not thinned


def test_a_playlist_is_not_opened():
    with pytest.raises((Irregular, av.FFmpegError)):
        Stream(b"#EXTftyp\n#EXTM3U\n#EXTINF:1,\nmissing.ts\n")


def test_vllms_limit_on_a_frames_size_holds(loaders, monkeypatch, thinned):
    VideoMediaIO(ImageMediaIO()).load_bytes(film())
    assert len(thinned) == 1
    monkeypatch.setenv("VLLM_MAX_IMAGE_PIXELS", "6000")
    assert_same(loaders[0], film(), num_frames=8)
    assert len(thinned) == 1 + (not hasattr(envs, "VLLM_MAX_IMAGE_PIXELS"))  # older releases have no such limit
