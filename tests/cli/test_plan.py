import json
import os
import subprocess
import sys

import pytest
import torch

from vllm_ascend_vit import VisionTower
from vllm_ascend_vit.planning.first_token import HOST_TIMES
from vllm_ascend_vit.planning.profile import BUILT_IN_PROFILES, load_profile


def test_sizes_become_the_processors_grids(command):
    ran = command(
        "plan", "--image", "1920x1080", "--image", "3X100X50", "--video", "63x640x360", "--ranks", 6, "--json"
    )
    report = json.loads(ran.out)
    assert (report["patches"], report["frames"]) == (68 * 120 + 3 * 4 * 6 + 32 * 22 * 40, 36)
    assert sum(sum(share.values()) for share in report["patches_by_rank"]) == report["patches"]
    assert report["predicted"]["vllm_weights"] is None


def test_it_draws_a_bar_a_rank_and_calls_the_times_predictions(command):
    out = command("plan", "--image", "1920x1080", "--video", "8x640x360", "--ranks", 4, "--profile", "910c").out
    assert sum("█▒" in line for line in out.splitlines()) == 4
    assert all(text in out for text in ("data mode", "weights mode", "profile 910c (estimated, not measured)"))


def test_a_first_token_is_the_host_measured_and_the_rest_predicted(command, checkpoint):
    out = command("plan", "--ranks", 8).out
    assert all(text in out for text in ("host, measured", "Tower and prefill are predicted", "vLLM 0.23, stock"))
    report = json.loads(command("plan", "--model", checkpoint, "--json").out)
    towers = [estimate["seconds"] for estimate in report["predicted"].values()]
    rows = report["first_token"]["seconds"]
    assert [row["tower_predicted"] for row in rows] == [towers[0], min(towers[1:])] * 2
    assert [row["host_measured"] for row in rows] == pytest.approx([one.full_hd for one in HOST_TIMES.values()])
    assert "first_token" not in json.loads(command("plan", "--model", "qwen3-asr-0.6b", "--json").out)


def test_it_works_in_an_ascii_locale(tmp_path):
    profile = BUILT_IN_PROFILES["910b"].model_copy(update={"name": "昇腾"})
    (tmp_path / "p.json").write_text(profile.model_dump_json(), encoding="utf-8")
    plan = [sys.executable, "-m", "vllm_ascend_vit", "plan", "--profile", tmp_path / "p.json"]
    locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    assert subprocess.check_output(plan, env=locale, encoding="ascii").count("=" * 30) == 2
    assert json.loads(subprocess.check_output([*plan, "--json"], env=locale))["profile"]["name"] == "昇腾"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--image", "[bold]big"], "--image [bold]big is not of the form WIDTHxHEIGHT"),
        (["--video", "640x360"], "is not of the form FRAMESxWIDTHxHEIGHT"),
        (["--image", "0x10"], "sides must be 1 to 32768"),
        (["--video", "999999999x64x64"], "counts 1 to 100000"),
        (["--profile", "910z"], "neither a file nor one of"),
        (["--model", "./absent"], "./absent is not a checkpoint folder"),
        (["--calibrate", "p.json", "--ranks", 1], "at least 2 ranks"),
    ],
)
def test_bad_arguments_get_one_line(command, arguments, message):
    ran = command("plan", *arguments)
    assert (ran.code, ran.out, ran.error.count("\n")) == (1, "", 0)
    assert message in ran.error


def test_calibration_overwrites_nothing_but_a_profile(command, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert "is not a device profile" in command("plan", "--calibrate", tmp_path / "config.json").error
    assert (tmp_path / "config.json").read_text() == "{}"


def test_a_calibrated_profile_is_saved_and_the_tower_plans_with_it(command, checkpoint, tmp_path, set_settings):
    path = tmp_path / "two ranks.json"
    report = json.loads(command("plan", "--model", checkpoint, "--calibrate", path, "--json").out)
    assert report["profile"] == json.loads(path.read_text())
    assert report["profile"]["measured"]
    set_settings(PROFILE=str(path))
    tower = VisionTower.from_pretrained(checkpoint, dtype=torch.float32)
    assert tower.adapter.setup().cost.profile == load_profile(str(path))
