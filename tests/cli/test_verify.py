import json
import shutil
from math import inf
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.cli import faults
from tests.support.checkpoints import TEXT, random_checkpoint
from vllm_ascend_vit.hosts.transformers.stock_rotary import StockRotary
from vllm_ascend_vit.tools.checking import verification
from vllm_ascend_vit.tools.checking.comparison import Layer
from vllm_ascend_vit.tools.ranks import RankPool

TRAINED = Path(__file__).parents[1] / "reader" / "model"
TOWER_LAYERS = ["block 0", "deepstack merger 0", "block 1", "deepstack merger 1", "block 2", "merger"]
SHARED = {"host's layers, shared plan", "VisionTower, shared plan"}
TOWER = SHARED | {"host's layers, whole plan", "VisionTower, whole plan"}


@pytest.fixture
def verify(command, set_settings):
    """The user's plan shares nothing, so the exchange runs only if `verify` insists."""
    set_settings(PLAN="whole")

    def run(model, *arguments):
        ran = command("verify", "--json", "--model", model, *arguments)
        report = json.loads(ran.out, parse_constant=pytest.fail)
        assert report["ok"] == (ran.code == 0)
        return ran, report["comparisons"]

    return run


@pytest.mark.parametrize(("dtype", "ranks", "most"), [("float32", 3, 1e-5), ("bfloat16", 2, 2e-2)])
def test_unharmed_code_passes(verify, dtype, ranks, most):
    ran, comparisons = verify(TRAINED, "--ranks", ranks, "--dtype", dtype)
    assert ran.code == 0
    assert {one["path"] for one in comparisons} == TOWER | {"mrope", "mrope_"}
    assert [layer["name"] for layer in comparisons[0]["layers"]] == TOWER_LAYERS
    layers = [layer for one in comparisons for layer in one["layers"]]
    assert all(layer["error"] < most and (layer["stock_error"] > 0) == (dtype != "float32") for layer in layers)


@pytest.mark.parametrize(
    ("fault", "first_layer", "paths"),
    [
        (faults.shuffle_heads_after_the_exchange, "block 1", SHARED),
        (faults.gather_shards_out_of_order, "gather (tokens out of order)", TOWER),
        (faults.let_padding_into_attention, "block 2", SHARED),
        (faults.read_only_the_time_row, "mrope of layer 0", {"mrope", "mrope_"}),
        (faults.drop_the_towers_rotary, "block 0", TOWER),
        (faults.drop_deepstack, "deepstack merger 0", TOWER),
        (faults.spoil_the_last_ranks_copy, "gather (the ranks' results differ)", TOWER),
    ],
)
def test_a_fault_is_caught_at_its_first_layer(verify, monkeypatch, fault, first_layer, paths):
    def faulty_pool(*arguments):
        pool = RankPool(*arguments)
        pool.run(fault)
        return pool

    monkeypatch.setattr(verification, "RankPool", faulty_pool)
    ran, comparisons = verify(TRAINED, "--ranks", 2)
    departures = {one["path"]: one["departure"] for one in comparisons if one["departure"]}
    assert departures == dict.fromkeys(paths, first_layer)
    assert ran.code == 1 and f"first depart from transformers at {first_layer}" in ran.error


def test_files_on_a_sharded_moe_checkpoint_with_yarn(command, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    text = {"rope_parameters": TEXT["rope_parameters"] | yarn}
    model = random_checkpoint(tmp_path / "model", moe=True, text=text, max_shard_size="2MB")
    Image.effect_mandelbrot((150, 70), (-2, -1, 1, 1), 30).save(picture := tmp_path / "a.png")
    ran = command("verify", "--model", model, picture, "--ranks", 2)
    assert ran.code == 0 and "Passed" in ran.out and "built-in" not in ran.out


def test_an_absent_file_is_named(command, tmp_path):
    ran = command("verify", "--model", TRAINED, tmp_path / "absent.png")
    assert ran.code == 1 and "absent.png: no such file" in ran.error


def test_the_norm_weights_are_the_checkpoints_own(tmp_path):
    weights = load_file(TRAINED / "model.safetensors")
    _, key_weight = StockRotary(TRAINED).norm_weights[2]
    assert torch.equal(key_weight, weights["model.language_model.layers.2.self_attn.k_norm.weight"])

    shutil.copy(TRAINED / "config.json", tmp_path)
    save_file({name: weight for name, weight in weights.items() if "visual" in name}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="lacks the language model's q_norm and k_norm weights"):
        StockRotary(tmp_path)


@pytest.mark.parametrize(("error", "stock_error"), [(inf, inf), (0.1, inf), (1.0, 0.9)])
def test_a_failing_stock_excuses_nothing(error, stock_error):
    assert Layer("merger", error, stock_error, rows=100).departs
