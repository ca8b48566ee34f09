"""Whatever a request holds, our front end makes of it exactly what vLLM's does, or raises the same error."""

import functools
import io
import re

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from PIL import Image
from vllm.multimodal.media import ImageMediaIO

from tests.preprocessing.support import assert_same, is_compact, items_of, render
from tests.support.properties import seeded
from vllm_ascend_vit.hosts.vllm.preprocessing.transport import unpack

each_family = pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "qwen2_5_vl", "qwen3_omni_moe"])
sides = st.integers(1, 40) | st.integers(41, 500) | st.sampled_from([224, 448])
FORMATS = {"JPEG": ["RGB", "L", "CMYK"], "PNG": ["RGB", "RGBA", "L", "LA", "P", "1", "I;16"], "WEBP": ["RGB", "RGBA"]}
OURS = [
    {},
    {},
    {"size": {"shortest_edge": 2**12, "longest_edge": 2**14}},
    {"size": {"shortest_edge": 2**19, "longest_edge": 2**20}},
    {"min_pixels": 2**10, "max_pixels": 2**15},
    {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]},
    {"do_normalize": False, "do_rescale": False},
]
UNUSUAL = [
    {"resample": 2},
    {"do_resize": False},
    {"do_normalize": False},
    {"do_rescale": False},
    {"do_convert_rgb": False},
    {"do_center_crop": True, "crop_size": {"height": 64, "width": 64}},
    {"input_data_format": "channels_first"},
    {"size": {"height": 64, "width": 64}},
    {"patch_size": 7},
    {"temporal_patch_size": 3},
    {"image_std": [0.5]},
    {"max_pixels": "many"},
]
SAMPLING = [{}, {}, {"do_sample_frames": True, "fps": 3}, {"do_sample_frames": True, "num_frames": 3}]


@pytest.fixture(scope="module")
def uncached(front_ends):
    return functools.cache(lambda family: front_ends(family, mm_processor_cache_gb=0))


def noise(data, *shape):
    return np.random.default_rng(data.draw(st.integers(0, 2**16))).integers(256, size=shape, dtype=np.uint8)


def draw_image(data):
    """A function, so that neither side sees what the other has done to it."""
    pixels = noise(data, data.draw(sides), data.draw(sides), 4)
    form = data.draw(st.sampled_from([*FORMATS, *FORMATS, "pillow", "array", "tensor"]))
    if form in ("array", "tensor"):
        return lambda: pixels[..., :3] if form == "array" else torch.from_numpy(pixels).permute(2, 0, 1)[:3]
    mode = data.draw(st.sampled_from(FORMATS.get(form, ["RGB", "RGBA", "L", "P"])))
    picture = Image.fromarray(pixels).convert("L" if mode == "I;16" else mode).convert(mode)
    if form == "pillow":
        return picture.copy
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = data.draw(st.integers(1, 8))  # the orientation
    picture.save(file, form, exif=exif)
    return lambda: ImageMediaIO().load_bytes(file.getvalue())


def draw_video(data, height=None):
    pictures = noise(data, 3, height or 4 + data.draw(sides), data.draw(sides), 3)
    order = data.draw(st.lists(st.integers(0, 2), min_size=1, max_size=9))
    facts = {"total_num_frames": len(order), "fps": 4.0, "duration": len(order) / 4, "video_backend": "opencv"}
    return lambda: (pictures[order], facts | {"frames_indices": list(range(len(order))), "do_sample_frames": False})


def outcome(renderer, makers, options):
    try:
        return render(renderer, {name: [make() for make in items] for name, items in makers.items()}, dict(options))
    except Exception as error:
        return type(error), re.sub("0x[0-9A-Fa-f]+", "", str(error))


def compare(pair, data, options):
    """Our result, if there is one."""
    images, videos = data.draw(st.sampled_from([(1, 0), (1, 0), (3, 0), (0, 1), (0, 2), (1, 1)]))
    makers = {"image": [draw_image(data) for _ in range(images)], "video": [draw_video(data) for _ in range(videos)]}
    makers = {name: items for name, items in makers.items() if items}
    options = options | (data.draw(st.sampled_from(SAMPLING)) if videos else {})
    return compare_on(pair, makers, options)


def compare_on(pair, makers, options):
    got, wanted = (outcome(renderer, makers, options) for renderer in pair)
    if isinstance(wanted, tuple):
        assert got == wanted
        return None
    # Without a cache an item's hash is the request's number.
    assert_same(got | {"mm_hashes": None}, wanted | {"mm_hashes": None}, pair.dtype)
    return got


@each_family
def test_usual_requests_take_our_path(uncached, family):
    results = []

    @seeded(70)
    def check(data):
        results.append(compare(uncached(family), data, data.draw(st.sampled_from(OURS))))

    check()
    answered = list(filter(None, results))
    assert len(answered) > len(results) / 2
    assert all(map(is_compact, answered))


@pytest.mark.parametrize("options", UNUSUAL, ids=str)
@seeded(8)
def test_unusual_options(uncached, options, data):
    compare(uncached("qwen3_vl"), data, options)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
@pytest.mark.parametrize("height", [1, 3, 4])
@seeded(4)
def test_a_video_whose_rows_transformers_may_take_for_channels(uncached, family, height, data):
    compare_on(uncached(family), {"video": [draw_video(data, height)]}, {})


def photo(seed, width=200, height=120):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


@pytest.mark.parametrize("size", [(1920, 1080), (1000, 1414), (4000, 3000), (9000, 60)])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
def test_pictures_of_many_bands(uncached, family, size):
    got, wanted = (
        render(renderer, {"image": [photo(0, *size)]}) | {"mm_hashes": None} for renderer in uncached(family)
    )
    assert is_compact(got)
    assert_same(got, wanted, uncached(family).dtype)


def test_a_very_steep_reduction_is_left_to_vllm(uncached):
    options = {"size": {"shortest_edge": 2**10, "longest_edge": 2**10}}
    got, wanted = (render(one, {"image": [photo(0, 32000, 170)]}, options) for one in uncached("qwen3_vl"))
    assert not is_compact(got)
    assert_same(got | {"mm_hashes": None}, wanted | {"mm_hashes": None}, torch.bfloat16)


def test_a_picture_too_thin_gets_vllms_error(uncached):
    got, wanted = (outcome(one, {"image": [lambda: photo(0, 2010, 10)]}, {}) for one in uncached("qwen3_vl"))
    assert got == wanted
    assert issubclass(got[0], Exception)


def test_the_cache_holds_and_sends_the_same_items(front_ends):
    pair = front_ends(dtype="float32")
    sent = []
    for seeds in ([0], [0], [1, 0, 2], [2, 2]):
        got, wanted = (render(renderer, {"image": list(map(photo, seeds))}) for renderer in pair)
        assert_same(got, wanted, torch.float32)
        sent.append([item is not None and "image_patches" in item for item in items_of(got)])
    assert sent == [[True], [False], [True, False, True], [False, False]]


@pytest.mark.parametrize("cache_gb", [0, 1])
def test_what_goes_back_to_a_client_is_in_vllms_own_form(front_ends, cache_gb):
    ours = front_ends(mm_processor_cache_gb=cache_gb).ours
    assert is_compact(render(ours, {"image": [photo(0)]}))
    (item,) = items_of(render(ours, {"image": [photo(0)]}, skip_mm_cache=True))
    assert item.keys() == {"pixel_values", "image_grid_thw"}


def test_a_still_image_and_a_repeated_frame_are_sent_once(uncached):
    slides = np.stack([photo(seed, 128, 96) for seed in [0] * 6 + [1] * 8 + [0] * 2])
    facts = {"total_num_frames": 16, "fps": 2.0, "duration": 8.0, "frames_indices": list(range(16))}
    image, video = items_of(
        render(uncached("qwen3_vl").ours, {"image": [photo(0, 128, 96)], "video": [(slides, facts)]})
    )
    assert unpack(image["image_patches"].data).pixels.nbytes == 128 * 96 * 3
    assert unpack(video["video_patches"].data).pixels.nbytes == 4 * 128 * 96 * 3
    assert unpack(video["video_patches"].data).order == [0, 0, 0, 1, 1, 1, 1, 0]


def test_sound_in_a_video_is_woven_in_as_ever(uncached):
    video = np.stack([photo(seed, 128, 96) for seed in range(8)])
    sound = np.random.default_rng(0).normal(0, 0.1, 64000).astype(np.float32)
    request = {
        "prompt": "<|vision_start|><|video_pad|><|vision_end|>",
        "multi_modal_data": {"video": [video], "audio": [sound]},
        "mm_processor_kwargs": {"use_audio_in_video": True},
    }
    got, wanted = (one.render_cmpl([dict(request)])[0] for one in uncached("qwen3_omni_moe"))
    assert "video_patches" in got["mm_kwargs"]["video"][0]
    for result in (got, wanted):
        result.update(mm_hashes=None, mm_placeholders=repr(result["mm_placeholders"]))
    assert_same(got, wanted, torch.bfloat16)
