"""Bytes counted at the collectives, in our tower and in vLLM's own `weights` mode."""

import pytest
import torch

from tests.support.observers import Observer
from tests.support.towers import pixels_for
from vllm_ascend_vit.hosts.transformers.checkpoint import load_tower
from vllm_ascend_vit.planning.estimates import plan_estimate, weights_mode_estimate
from vllm_ascend_vit.settings import Settings
from vllm_ascend_vit.tools.measuring.contenders import stock_vllm, vision_tower
from vllm_ascend_vit.tools.ranks import RankPool

GRIDS = [(1, 16, 16)]


@torch.no_grad()
def count(rank, checkpoint):
    ours, stock = (
        build(rank, load_tower(checkpoint, torch.float32, rank.device))
        for build in (vision_tower, lambda *arguments: stock_vllm(*arguments, mode="weights"))
    )
    runner, setup = ours.adapter.runner, ours.adapter.setup()
    runner.settings = Settings(plan="shared")
    with Observer() as on_ours:
        ours(pixels_for(GRIDS), GRIDS)

    # vLLM's all-reduce is an op of its own, which an observer cannot see into.
    reduced, all_reduce = [], torch.distributed.all_reduce

    def counting(tensor, *arguments, **options):
        with Observer() as observer:
            all_reduce(tensor, *arguments, **options)
        reduced.extend((tensor.shape[0], message.bytes_to_peers) for message in observer.messages)

    torch.distributed.all_reduce = counting
    stock(pixels_for(GRIDS), GRIDS)
    return {
        "our blocks": sum(message.bytes_to_peers for message in on_ours.exchanges()),
        "vllm's blocks": sum(sent for rows, sent in reduced if rows == 256),  # the mergers reduce 64 tokens
        "ours": sum(message.bytes_to_peers for message in on_ours.messages[1:]),
        "vllm": sum(sent for _, sent in reduced),
        "ours predicted": plan_estimate(runner.plan(setup, GRIDS), setup.cost).bytes_sent // rank.count,
        "vllm predicted": weights_mode_estimate(GRIDS, setup.cost).bytes_sent // rank.count,
    }


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_one_image_sends_a_pth_of_weights_mode(with_heads, ranks):
    with RankPool(ranks, "cpu") as pool:
        for sent in pool.run(count, with_heads[16]):
            assert sent["our blocks"] * ranks == sent["vllm's blocks"] > 0
            assert (sent["ours"], sent["vllm"]) == (sent["ours predicted"], sent["vllm predicted"])
