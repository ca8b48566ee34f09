import json

import torch
from transformers import LlamaConfig

from tests.support.towers import our_tower
from vllm_ascend_vit.tools.measuring.contenders import Contender, stock_transformers, vision_tower
from vllm_ascend_vit.tools.measuring.harness import race, take_turns


def test_every_installed_peer_runs_and_agrees(command, checkpoint):
    ran = command(
        "bench",
        "--model",
        checkpoint,
        "--image",
        "96x160",
        "--video",
        "4x64x64",
        "--ranks",
        2,
        "--dtype",
        "float32",
        "--json",
    )
    results = {result["name"]: result for result in json.loads(ran.out)["results"]}
    assert ran.code == 0
    assert set(results) == {"ours", "ours, accelerate", "vLLM", "vLLM, data mode", "vLLM, weights mode", "transformers"}
    assert all(len(result["timing"]["samples"]) == 3 for result in results.values())
    # The first is the yardstick. Another implementation rounds differently, so zero would mean that it never ran.
    assert all(0 < result["difference"] < 1e-4 for name, result in results.items() if not name.startswith("ours"))
    assert results["ours, accelerate"]["difference"] < 1e-4


def test_a_wrong_tower_does_not_agree(checkpoint):
    def wrong(rank, visual):
        visual.pos_embed.weight.copy_(30 * visual.pos_embed.weight.flip(0))
        return stock_transformers(rank, visual)

    contenders = [Contender("ours", 1, vision_tower), Contender("wrong", 1, wrong)]
    with race(contenders, our_tower(checkpoint, None).shape, torch.bfloat16, "cpu") as ready:
        assert [result.agrees for result in ready.run([(1, 6, 10)], rounds=1)] == [True, False]


def test_contenders_take_turns_in_a_rotating_order():
    order = []
    take_turns({name: lambda name=name: order.append(name) or 1.0 for name in "abc"}, rounds=3)
    assert "".join(order) == "abcbcacab"


def test_the_break_even_count_is_found_for_a_text_only_model(command, tmp_path):
    LlamaConfig(hidden_size=64).save_pretrained(tmp_path)
    report = json.loads(command("bench", "--break-even", "--model", tmp_path, "--ranks", 2, "--json").out)
    assert report["hidden_size"] == 64
    assert [row["tokens"] for row in report["seconds"]] == [2**power for power in range(4, 14)]
    assert "takes no batch" in command("bench", "--break-even", "--ranks", 2, "--image", "64x64").error
