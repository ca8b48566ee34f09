import json
import os
import platform
import shutil
import subprocess
import sys
from copy import deepcopy
from functools import partial
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import random_checkpoint
from tests.support.towers import our_tower, pixels_for, relative_error, stock_embeddings, stock_model
from vllm_ascend_vit import VisionTower
from vllm_ascend_vit.devices.cpu import Cpu
from vllm_ascend_vit.hosts.transformers.stock_rotary import StockRotary

GRIDS = [(1, 4, 6), (2, 2, 4)]
SAFE = "model.safetensors"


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


def as_pickles(folder, shards=1, **options):
    """With other values than the safetensors file beside them, so that the result tells which was read."""
    weights = [(key, (2 * x).mT.contiguous().mT if x.ndim == 2 else x) for key, x in load_file(folder / SAFE).items()]
    files = {f"shard-{n}.bin" if shards > 1 else "pytorch_model.bin": dict(weights[n::shards]) for n in range(shards)}
    for file, shard in files.items():
        torch.save(shard, folder / file, **options)
    if shards > 1:
        index = {"metadata": {}, "weight_map": {key: file for file, shard in files.items() for key in shard}}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def with_a_stale_index(folder):
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(folder / SAFE), "model-00001-of-00002.safetensors")}
    (folder / f"{SAFE}.index.json").write_text(json.dumps(index))


def with_a_file_that_the_config_names(folder):
    save_file({key: 2 * x for key, x in load_file(folder / SAFE).items()}, folder / "tuned.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": "tuned.safetensors"}))


@pytest.mark.parametrize(
    ("arrange", "keep_safetensors"),
    [
        (with_a_stale_index, True),
        (with_a_file_that_the_config_names, True),
        (as_pickles, True),
        (as_pickles, False),
        (partial(as_pickles, shards=3), False),
        (partial(as_pickles, _use_new_zipfile_serialization=False), False),
    ],
)
def test_the_same_files_are_read_as_by_transformers(copy, arrange, keep_safetensors):
    arrange(copy)
    if not keep_safetensors:
        (copy / SAFE).unlink()
    assert error_against(copy, copy) < 1e-4
    if not (copy / "shard-0.bin").exists():  # there, no file has both of a layer's norms
        wanted = stock_model(copy).model.language_model.layers[0].self_attn.q_norm.weight
        assert torch.equal(StockRotary(copy).norm_weights[0][0].float(), wanted)


def test_code_in_a_pickle_is_not_run(copy):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(copy / "made"),)

    torch.save(load_file(copy / SAFE) | {"more": MakesAFolder()}, copy / "pytorch_model.bin")
    (copy / SAFE).unlink()
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is truncated, or holds more than weights"):
        VisionTower.from_pretrained(copy)
    assert not (copy / "made").exists()


@pytest.mark.parametrize(
    ("file", "message"),
    [("pytorch_model.bin", "is truncated"), (f"{SAFE}.index.json", "is not an index"), ("config.json", "is not JSON")],
)
def test_a_damaged_file_is_named(copy, file, message):
    (copy / SAFE).unlink()
    (copy / file).write_text('{"weight_map": ')
    with pytest.raises(ValueError, match=f"{file} {message}"):
        VisionTower.from_pretrained(copy)


def test_the_moe_model(tmp_path):
    folder = random_checkpoint(tmp_path, moe=True)
    assert error_against(folder, folder) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_if_one_rank_only_emulates_a_dtype_all_compute_in_float32(groups, checkpoint, dtype):
    def embed(group):
        with patch.object(Cpu, "emulates", lambda *_: group.rank() == 1):
            return VisionTower.from_pretrained(checkpoint, dtype, group=group)(pixels_for(GRIDS), GRIDS)

    widened = deepcopy(stock_model(checkpoint, dtype).model.visual).float().requires_grad_(False)
    output = widened(pixels_for(GRIDS), torch.tensor(GRIDS))
    wanted = torch.cat([output.pooler_output, *output.deepstack_features], dim=1)
    for got in groups.run(2, embed):
        assert got.dtype == dtype
        assert relative_error(got, wanted) < 1.05 * relative_error(wanted.to(dtype), wanted)  # it is rounded once


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has AVX2")
def test_a_cpu_held_to_avx2_emulates_both_16_bit_dtypes():
    """In a process of its own, since oneDNN reads the variable once."""
    check = "[Cpu().emulates(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]"
    command = [sys.executable, "-c", f"import torch; from vllm_ascend_vit.devices.cpu import Cpu; print({check})"]
    printed = subprocess.check_output(command, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, text=True)
    assert printed.strip() == "[True, True, False]"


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
        (torch.zeros(24, 1536), None, "must be integers .* got None"),
        (torch.zeros(24, 1536), [(1, 4, 6), (1, 4)], "must be integers"),
        (torch.zeros(24, 1536, dtype=torch.uint8), [(1, 4, 6)], "normalised floats; got torch.uint8"),
    ],
)
def test_bad_input(checkpoint, pixels, grids, message):
    with pytest.raises(ValueError, match=message):
        our_tower(checkpoint, None)(pixels, grids)
