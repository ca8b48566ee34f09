import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import random_checkpoint
from tests.support.towers import our_tower, pixels_for, relative_error, stock_embeddings
from vllm_ascend_vit import VisionTower

GRIDS = [(1, 4, 6), (2, 2, 4)]


def error_against(stock, model):
    tower = VisionTower.from_pretrained(model, dtype=torch.float32)
    return relative_error(tower(pixels_for(GRIDS), torch.tensor(GRIDS)), stock_embeddings(stock, GRIDS))


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


@pytest.fixture
def vision_shards(tmp_path):
    """A sharded checkpoint with the same weights as `checkpoint`, less the files of the language model."""
    folder = random_checkpoint(tmp_path / "sharded", max_shard_size="500KB")
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for key, file in files.items() if "visual" in key}
    others = set(files.values()) - needed
    assert len(needed) > 1
    assert others
    for file in others:
        (folder / file).unlink()
    return folder


def test_only_the_shards_with_vision_weights_are_read(checkpoint, vision_shards):
    assert error_against(checkpoint, vision_shards) < 1e-4


def test_a_hub_name(checkpoint, vision_shards, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--example--tiny-qwen3-vl", "0" * 40
    shutil.copytree(vision_shards, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert error_against(checkpoint, "example/tiny-qwen3-vl") < 1e-4


def test_the_moe_model(tmp_path):
    folder = random_checkpoint(tmp_path, moe=True)
    assert error_against(folder, folder) < 1e-4


def test_a_missing_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent is not a checkpoint folder: it has no config\.json"):
        VisionTower.from_pretrained(tmp_path / "absent")


def test_missing_weights(copy):
    (copy / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks model\.safetensors"):
        VisionTower.from_pretrained(copy)


def test_truncated_weights(copy):
    file = copy / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        VisionTower.from_pretrained(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weight: None, r"lacks 1 of the tower's weights, such as visual\.blocks\.1\.attn\.proj\.weight"),
        (lambda weight: weight.to(torch.float8_e4m3fn), "is quantised"),
        (lambda weight: weight[1:], r"has shape \[287, 288\], but config\.json implies \[288, 288\]"),
    ],
)
def test_a_bad_weight(copy, change, message):
    weights, key = load_file(copy / "model.safetensors"), "model.visual.blocks.1.attn.proj.weight"
    weights[key] = change(weights[key])
    save_file({key: x.clone() for key, x in weights.items() if x is not None}, copy / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        VisionTower.from_pretrained(copy)


def test_another_architecture(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ValueError, match="is a llama model; supported are qwen3_vl"):
        VisionTower.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.float64}, "float64 is not supported"),
        ({"dtype": torch.int8}, "int8 is not supported"),
        ({"device": "tpu:0"}, "'tpu' is not available"),
    ],
)
def test_a_wrong_dtype_or_device(checkpoint, options, message):
    with pytest.raises(ValueError, match=message):
        VisionTower.from_pretrained(checkpoint, **options)


@pytest.mark.parametrize(
    ("pixels", "grids", "message"),
    [
        (torch.zeros(20, 1536), [(1, 4, 6)], r"shape \[20, 1536\], but grid_thw describes \[24, 1536\]"),
        (torch.zeros(24, 1176), [(1, 4, 6)], r"shape \[24, 1176\], but grid_thw describes \[24, 1536\]"),
        (torch.zeros(4, 1536), [(10**12, 2, 2)], "but grid_thw describes"),
        (torch.zeros(4, 1536), [(10**12, 2, 2), (1, 0, 4)], "must be three positive numbers"),
        (torch.zeros(12, 1536), [(1, 3, 4)], "must be multiples of 2"),
        (torch.zeros(12, 1536), [(1, 0, 4)], "must be three positive numbers"),
        (torch.zeros(24, 1536), (1, 4, 6), r"must be integers of shape \[items, 3\]"),
        (torch.zeros(24, 1536), [(1.0, 4.0, 6.0)], "must be integers"),
        (torch.zeros(24, 1536, dtype=torch.uint8), [(1, 4, 6)], "normalised floats; got torch.uint8"),
    ],
)
def test_bad_input(checkpoint, pixels, grids, message):
    with pytest.raises(ValueError, match=message):
        our_tower(checkpoint, None)(pixels, grids)
