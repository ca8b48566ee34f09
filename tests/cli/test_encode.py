import json
import os
import resource
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.support.files import read_media
from tests.support.tables import READER
from tests.support.towers import relative_error, stock_embeddings
from tests.support.videos import moving_pictures, write_video
from vllm_ascend_vit.encoding.batches import READ_AHEAD, read_ahead
from vllm_ascend_vit.encoding.file import EmbeddingsFile, header_room
from vllm_ascend_vit.encoding.job import encode_files
from vllm_ascend_vit.hosts.transformers.processors import load_processors
from vllm_ascend_vit.tools.ranks import RankPool
from vllm_ascend_vit.tower.runner import Runner

VERSION_1 = Path(__file__).with_name("embeddings-v1.safetensors")
(PICTURE,) = moving_pictures(1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PICTURE.save("a.png")


@pytest.fixture
def encode(command):
    def run(*arguments, model=READER, out="out.safetensors"):
        return command("encode", *arguments, "--model", model, "--out", out, "--device", "cpu")

    return run


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(encode, cause, *arguments, **options):
    before = contents()
    code, out, error = encode(*arguments, **options)
    assert (code, out) == (1, "")
    assert error.startswith("error: ") and "\n" not in error
    assert cause in error
    assert contents() == before


@pytest.mark.parametrize("ranks", [1, 3])
def test_files_and_folders_get_transformers_embeddings(encode, ranks):
    for name in ("trip/day 2", "trip/.thumbnails"):
        Path(name).mkdir(parents=True)
    pictures = ['./say "é".webp', "trip/B.JPG", "trip/day 2/c.png"]
    for index, name in enumerate([*pictures, "trip/.thumbnails/c.png"]):
        PICTURE.rotate(20 * index, expand=True).save(name)
    write_video("trip/clip.mp4", moving_pictures(31))
    for name in ("trip/._B.JPG", "trip/.DS_Store", "trip/notes.txt"):
        Path(name).write_text("not a picture")

    code, out, error = encode("a.png", pictures[0], "trip/", "a.png", "--ranks", ranks, "--dtype", "float32", "--json")
    assert (code, error) == (0, "")

    names = ["a.png", *pictures[:2], "trip/clip.mp4", pictures[2]]
    tensors, ours = load_file("out.safetensors"), EmbeddingsFile("out.safetensors")
    with safe_open("out.safetensors", "pt") as file:
        grids = json.loads(file.metadata()["grid_thw"])
    assert list(ours) == list(grids) == names and tensors.keys() == set(names)
    for name in names:
        pixels, grid = read_media(Path(name), load_processors(READER))
        assert [grids[name]] == [ours[name].grid_thw.tolist()] == grid.tolist()
        assert relative_error(tensors[name], stock_embeddings(READER, grid.tolist(), pixels=pixels)) < 1e-5
        assert ours[name].sampled_fps == (pytest.approx(5 / 3) if name.endswith("mp4") else None)
    assert json.loads(out) == {
        "out": "out.safetensors",
        "files": 5,
        "tokens": sum(map(len, tensors.values())),
        "bytes": Path("out.safetensors").stat().st_size,
        "ranks": ranks,
        "dtype": "float32",
        "skipped": ["trip/notes.txt"],
    }


def test_an_earlier_result_is_replaced_only_on_success(encode):
    shutil.copy(VERSION_1, "out.safetensors")
    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:-200])
    assert_refused(encode, "cut.png: it is truncated", "a.png", "cut.png", "--ranks", 2)

    assert encode("a.png").out.startswith("Wrote out.safetensors: 1 file, 6 tokens, ")
    assert {name: tensor.dtype for name, tensor in load_file("out.safetensors").items()} == {"a.png": torch.bfloat16}
    assert sorted(map(str, contents())) == ["a.png", "cut.png", "out.safetensors"]


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        *((name, "will not be replaced") for name in ("a.png", "link", "model/model.safetensors")),
        ("model", "is a folder"),
        ("absent/out.safetensors", "cannot write absent/out.safetensors: No such file"),
    ],
)
def test_a_bad_output_is_refused(encode, out, cause):
    shutil.copytree(READER, "model")
    Path("link").symlink_to("a.png")
    assert_refused(encode, cause, "a.png", model="model", out=out)


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("absent.png", lambda path: None, "absent.png: no such file or folder"),
        ("empty", Path.mkdir, "empty: the folder holds no image or video"),
        ("empty.png", Path.touch, "empty.png: the file is empty"),
        ("pipe", os.mkfifo, "pipe: a pipe or a device"),
        ("__metadata__", Path.touch, "write ./__metadata__"),
        (os.fsdecode(b"caf\xe9.png"), Path.touch, "the name is not UTF-8"),
    ],
    ids=["absent", "empty folder", "empty file", "pipe", "reserved name", "Latin-1 name"],
)
def test_a_bad_input_is_refused(encode, name, make, cause):
    make(Path(name))
    assert_refused(encode, cause, "a.png", name)


def rewrite(name, change):
    return lambda model: (model / name).write_bytes(change((model / name).read_bytes()))


def without_processors(model):
    for path in model.glob("*processor_config.json"):
        path.unlink()


def with_huge_weights(model):
    weights = load_file(READER / "model.safetensors")
    save_file({name: weight * 1e4 for name, weight in weights.items()}, model / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "./model is not a checkpoint folder"),
        (lambda model: (model / "model.safetensors").unlink(), "./model lacks model.safetensors"),
        (rewrite("model.safetensors", lambda data: data[:-9]), "model.safetensors is truncated"),
        (rewrite("config.json", lambda data: data[:-9]), "model/config.json is not JSON"),
        (rewrite("config.json", lambda data: b'{"model_type": "llama"}'), "./model is a llama model"),
        (without_processors, "preprocessor_config.json"),
        (with_huge_weights, "a.png: its embeddings are not finite in torch.float16"),
    ],
)
def test_a_bad_checkpoint_is_refused(encode, damage, cause):
    damage(shutil.copytree(READER, Path("model")))
    assert_refused(encode, cause, "a.png", "--dtype", "float16", model="./model")


def test_a_bad_setting_is_refused(encode, set_settings):
    set_settings(PATCH_BUDGET="lots")
    assert_refused(encode, "PATCH_BUDGET=lots", "a.png")


def test_an_unknown_device_or_dtype_is_refused(command):
    arguments = ["encode", "a.png", "--model", READER, "--out", "out.safetensors"]
    assert_refused(command, "device 'tpu' is not available", *arguments, "--device", "tpu")
    code, _, error = command(*arguments, "--dtype", "int8")
    assert code == 2 and "'int8' is not one of" in error


def copies(count):
    for index in range(count):
        os.link("a.png", f"{index}.png")
    Path("draft").touch()
    return [f"{index}.png" for index in range(count)]


def test_small_files_share_batches_and_a_repeated_frame_runs_once(set_settings):
    def patches_of_each_batch(rank, names):
        patches, plan = [], Runner.plan

        def recording(runner, *arguments):
            passes = plan(runner, *arguments)
            patches.append(sum(one.patches(rank.index) for one in passes))
            return passes

        with patch.object(Runner, "plan", recording):
            encode_files(rank, names, str(READER), torch.float32, Path("draft"))
        return patches

    first, second = moving_pictures(2)
    slides = write_video(Path("slides.mov"), [first] * 8 + [second] * 8, fps=2, codec="png", pixels="rgb24")
    set_settings(PATCH_BUDGET=str(4 * 24), PLAN="whole")  # a file, or a frame, has 24 patches
    with RankPool(2, "cpu") as pool:
        assert pool.run(patches_of_each_batch, copies(10)) == [[4 * 24, 24]] * 2
        Path("draft").write_bytes(b"")
        assert pool.run(patches_of_each_batch, [str(slides)]) == [[24]] * 2
    pixels, grids = read_media(slides, load_processors(READER))
    assert grids.tolist() == [[8, 4, 6]]
    wanted = stock_embeddings(READER, grids.tolist(), pixels=pixels)
    assert relative_error(EmbeddingsFile("draft")[str(slides)].embeddings, wanted) < 1e-5


def test_reading_stays_a_few_files_ahead():
    handed_out = []
    names = (handed_out.append(number) or str(number) for number in range(50))
    for taken, number in enumerate(read_ahead(int, names)):
        assert number == taken
        assert len(handed_out) == min(taken + READ_AHEAD, 50)


def peak_growth(few, many):
    """The bytes by which encoding `many` raises a rank's peak memory, once it has encoded `few`."""

    def peak_after(rank, names):
        torch.set_num_threads(1)
        encode_files(rank, names, str(READER), torch.float32, Path("draft"))
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    with RankPool(1, "cpu") as pool:
        (before,), (after,) = pool.run(peak_after, few), pool.run(peak_after, many)
    return after - before


def test_memory_does_not_grow_with_the_number_of_files(set_settings):
    set_settings(PATCH_BUDGET="1024")
    PICTURE.resize((256, 256)).save("a.png")
    names = copies(1000)
    growth = peak_growth(names[:60], names)
    # The pixels are many times larger still.
    assert growth < Path("draft").stat().st_size / 2


def test_a_long_video_is_never_held_at_full_size():
    picture = PICTURE.resize((1280, 720))
    Path("draft").touch()
    for name, frames in (("short.mp4", 20), ("long.mp4", 150)):
        write_video(name, [picture] * frames, fps=2, codec="mpeg4")
    assert peak_growth(["short.mp4"], ["long.mp4"]) < 150 * 1280 * 720 * 3 / 4


def test_a_version_1_file_opens():
    file = EmbeddingsFile(VERSION_1)
    assert (file.model, list(file)) == ("tiny", ["café.png", "clips/a.mp4"])
    image, video = file.values()
    assert torch.equal(image.embeddings, torch.arange(8, dtype=torch.bfloat16).view(2, 4))
    assert torch.equal(video.embeddings, -torch.arange(12, dtype=torch.bfloat16).view(3, 4))
    assert (image.grid_thw.tolist(), image.sampled_fps) == ([1, 2, 4], None)
    assert (video.grid_thw.tolist(), video.sampled_fps) == ([3, 2, 2], 2.0)


def test_other_files_do_not_open():
    Path("later").write_bytes(VERSION_1.read_bytes().replace(b'embeddings":"1"', b'embeddings":"2"'))
    for path, cause in [
        ("later", "version 2"),
        ("a.png", "not a safetensors"),
        (READER / "model.safetensors", "encode"),
    ]:
        with pytest.raises(ValueError, match=cause):
            EmbeddingsFile(path)


def test_more_names_than_a_header_holds_are_refused():
    with pytest.raises(ValueError, match="encode fewer files"):
        header_room([f"{index:04000}" for index in range(9000)], "model")
