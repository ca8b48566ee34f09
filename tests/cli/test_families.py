"""`plan`, `bench`, `verify` and `encode`'s input, for the other families."""

import json
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import soundfile
from PIL import Image
from transformers import AutoProcessor, Qwen2VLVideoProcessor, WhisperFeatureExtractor
from transformers.video_utils import VideoMetadata, load_video

from tests.support.families import FAMILIES, ORIGINAL_ASR, family_checkpoint
from tests.support.files import read_media
from tests.support.videos import moving_pictures, write_video
from vllm_ascend_vit.hosts.transformers.features import log_mel
from vllm_ascend_vit.hosts.transformers.processors import load_processors
from vllm_ascend_vit.media import sound


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return cache(lambda family: family_checkpoint(tmp_path_factory.mktemp(family), family))


def tone(seconds, rate):
    time = np.arange(int(seconds * rate)) / rate
    return 0.3 * np.sin(2 * np.pi * (300 + 100 * time) * time)


@pytest.mark.parametrize(
    ("arguments", "patches", "frames"),
    [
        (["--model", "qwen3.5-0.8b"], 68 * 120, 1),
        (["--model", "qwen2.5-vl-7b"], 78 * 138, 1),
        (["--model", "qwen3-omni-30b-a3b"], 68 * 120, 1),
        (["--model", "qwen3-omni-30b-a3b", "--audio", "2x8.5", "--audio", "1"], 2 * (104 + 7) + 13, 5),
        (["--model", "qwen3-asr-0.6b"], 300 * 13, 38),
    ],
)
def test_plan_spreads_each_built_in_tower(command, arguments, patches, frames):
    report = json.loads(command("plan", *arguments, "--ranks", 2, "--profile", "cpu", "--json").out)
    assert (report["patches"], report["frames"]) == (patches, frames)
    assert all(0.45 < sum(share.values()) / patches < 0.55 for share in report["patches_by_rank"])


@pytest.mark.parametrize("family", [*FAMILIES, ORIGINAL_ASR])
def test_plan_reads_each_checkpoint(command, checkpoints, family):
    out = command("plan", "--model", checkpoints(family)).out
    assert "this plan" in out
    assert ("not for sound" in out) == ("asr" in family)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--audio", "3"], "qwen3-vl-8b has no audio encoder"),
        (["--model", "qwen3-asr-1.7b", "--image", "64x64"], "qwen3-asr-1.7b has no vision tower"),
        (["--model", "qwen3-omni-30b-a3b", "--image", "64x64", "--audio", "3"], "give it alone"),
        (["--model", "qwen3-asr-1.7b", "--audio", "1:30"], "is not of the form SECONDS"),
        (["--model", "qwen3-asr-1.7b", "--audio", "1000x1000"], "to 360000 seconds in all"),
    ],
)
def test_a_batch_that_the_model_cannot_take_is_refused(command, arguments, message):
    ran = command("plan", *arguments)
    assert ran.code == 1 and message in ran.error


@pytest.mark.parametrize(
    ("family", "batch", "contenders"),
    [
        ("qwen3_5", ["--image", "96x160"], 6),
        ("qwen2_5_vl", ["--image", "300x200"], 6),
        ("qwen3_omni_moe", ["--audio", "9.5"], 4),
    ],
)
def test_bench_agrees_with_every_peer(command, checkpoints, family, batch, contenders):
    ran = command("bench", "--model", checkpoints(family), *batch, "--ranks", 2, "--dtype", "float32", "--json")
    results = json.loads(ran.out)["results"]
    assert (ran.code, len(results)) == (0, contenders)
    assert all(result["difference"] < 1e-4 for result in results)


@pytest.mark.parametrize("family", [*FAMILIES, ORIGINAL_ASR])
def test_verify_passes(command, checkpoints, family):
    ran = command("verify", "--model", checkpoints(family), "--ranks", 2, "--dtype", "float32", "--json")
    assert ran.code == 0, ran.error
    comparisons = json.loads(ran.out)["comparisons"]
    subjects = {one["subject"] for one in comparisons}
    assert ("built-in pictures" in subjects) == ("asr" not in family)
    assert ("built-in recordings" in subjects) == ("asr" in family or "omni" in family)
    assert "image positions" in subjects
    assert all(layer["error"] < 1e-4 for one in comparisons for layer in one["layers"])


def test_verify_gives_each_file_to_its_tower(command, checkpoints, tmp_path):
    soundfile.write(recording := tmp_path / "a.flac", tone(9, 44100), 44100)
    Image.effect_mandelbrot((150, 70), (-2, -1, 1, 1), 30).save(picture := tmp_path / "a.png")
    ran = command("verify", "--model", checkpoints("qwen3_omni_moe"), recording, picture, "--json")
    paths = {(one["subject"], one["path"].split(",")[0]) for one in json.loads(ran.out)["comparisons"]}
    assert ran.code == 0
    assert {path for subject, path in paths if subject == str(recording)} == {"audio encoder"}
    assert {path for subject, path in paths if subject == str(picture)} == {"host's layers", "VisionTower"}


@pytest.mark.parametrize(("name", "rate", "channels"), [("a.wav", 16000, 1), ("b.FLAC", 48000, 2), ("c.ogg", 44100, 1)])
def test_sound_is_read_at_16_khz_in_mono(tmp_path, name, rate, channels):
    soundfile.write(tmp_path / name, np.stack([tone(3, rate)] * channels, axis=1), rate)
    wanted = WhisperFeatureExtractor(feature_size=128)(tone(3, 16000), sampling_rate=16000)["input_features"][
        0, :, :300
    ]
    got = log_mel(sound.load_sound(tmp_path / name), 128).numpy()
    assert got.shape == wanted.shape
    assert np.abs(got.max(0) - wanted.max(0))[2:-2].max() < 0.02
    assert np.abs(got.argmax(0) - wanted.argmax(0)).max() <= 1


def test_bad_sound_is_named_with_the_cause(tmp_path, monkeypatch):
    (tmp_path / "text.wav").write_text("no sound here")
    soundfile.write(tmp_path / "click.wav", tone(0.01, 16000), 16000)
    soundfile.write(tmp_path / "long.wav", tone(3, 16000), 16000)
    write_video(tmp_path / "silent.mp4", moving_pictures(2))
    monkeypatch.setattr(sound, "MAX_SECONDS", 2)
    causes = {"text.wav": "not sound", "click.wav": "shorter", "long.wav": "longer", "silent.mp4": "no sound"}
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
            sound.load_sound(tmp_path / name)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_omni_moe"])
def test_a_video_is_sized_frame_by_frame_as_transformers_does(checkpoints, tmp_path, family):
    path = write_video(tmp_path / "a.mp4", moving_pictures(40, (704, 512)))
    decoded, metadata = load_video(str(path), backend="pyav")
    wanted = AutoProcessor.from_pretrained(checkpoints(family)).video_processor(
        videos=[decoded], video_metadata=[metadata], do_sample_frames=True, fps=2, return_tensors="pt"
    )
    pixels, grid = read_media(path, load_processors(checkpoints(family)))
    assert grid.tolist() == wanted["video_grid_thw"].tolist()
    assert (pixels - wanted["pixel_values_videos"]).abs().mean() < 0.005


@pytest.mark.parametrize(
    "saved",
    [
        {},
        {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14},
        {"size": {"shortest_edge": 4000, "longest_edge": 90000}, "min_pixels": None, "max_pixels": 50000},
        {"size": {"min_pixels": 1, "max_pixels": 2}, "min_pixels": 3136, "max_pixels": 50000, "max_frames": 9},
    ],
    ids=["defaults", "older names", "both names", "older names in size"],
)
def test_qwen2_vl_video_rules_are_those_of_transformers(checkpoints, tmp_path, saved):
    folder = shutil.copytree(checkpoints("qwen2_5_vl"), tmp_path / "model")
    (folder / "video_preprocessor_config.json").write_text(json.dumps(saved))
    ours, stock = load_processors(folder), Qwen2VLVideoProcessor.from_pretrained(folder)
    assert ours.rules()["pixel budgets"][1] == (stock.size["shortest_edge"], stock.size["longest_edge"])
    assert np.array_equal(ours.rules()["normalisation"][1], (stock.image_mean, stock.image_std))
    for fps in (1, 24, 29.97):
        for frames in (*range(2, 400), 20_000):
            wanted = stock.sample_frames(VideoMetadata(total_num_frames=frames, fps=fps), fps=2)
            # Its float step sometimes gives one more index, which is past the last frame.
            assert ours.sample(frames, fps) == wanted[wanted < frames].tolist()


def test_videos_are_read_without_torchvision(checkpoints, tmp_path):
    path = write_video(tmp_path / "a.mp4", moving_pictures(40))
    models = [checkpoints("qwen2_5_vl"), checkpoints("qwen3_5")]
    program = (
        "import pathlib, sys; sys.modules['torchvision'] = None;"
        "from vllm_ascend_vit.hosts.transformers.processors import load_processors;"
        "from tests.support.files import read_media;"
        "print([read_media(pathlib.Path(sys.argv[1]), load_processors(model))[1].tolist() for model in sys.argv[2:]])"
    )
    ran = subprocess.run([sys.executable, "-c", program, path, *models], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == [read_media(path, load_processors(model))[1].tolist() for model in models]
