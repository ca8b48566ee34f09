import json

import pytest
import torch

from vllm_ascend_vit.cli.break_even import advice, as_json, as_table, break_even
from vllm_ascend_vit.cli.options import Dtype
from vllm_ascend_vit.collectives import pad_and_shard
from vllm_ascend_vit.tools.measuring.break_even import TOKEN_COUNTS, BreakEven, Comparison, sharded_step, stock_step
from vllm_ascend_vit.tools.measuring.harness import Timing
from vllm_ascend_vit.tools.ranks import RankPool


def found_with(*sharded_seconds):
    """Stock takes one second at 16, 32, 48... tokens."""
    rows = enumerate(sharded_seconds, start=1)
    return BreakEven(tuple(Comparison(16 * step, Timing((1.0,)), Timing((seconds,))) for step, seconds in rows))


@pytest.mark.parametrize(
    ("sharded_seconds", "tokens"),
    [((2, 1.1, 0.9, 0.5), 48), ((0.9, 0.9), 16), ((0.9, 1.1, 0.9), 48), ((0.9, 1.1), None), ((1, 1), None)],
)
def test_the_count_is_where_sharding_starts_to_win_for_good(sharded_seconds, tokens):
    assert found_with(*sharded_seconds).tokens == tokens


@pytest.mark.parametrize(("lost", "tokens"), [(0, 16), (1, 16), (2, None)])
def test_sharding_must_win_four_rounds_in_five(lost, tokens):
    sharded = Timing((1.1,) * lost + (0.9,) * (5 - lost))
    assert BreakEven((Comparison(16, Timing((1.0,) * 5), sharded),)).tokens == tokens


def test_the_advice_names_the_setting():
    assert advice(found_with(2, 0.5)).endswith("VLLM_ASCEND_VIT_SP_MIN_TOKENS=32")
    assert advice(found_with(2, 2)).endswith("at 32 tokens: leave VLLM_ASCEND_VIT_SP_MIN_TOKENS unset.")
    assert list(as_table(found_with(2, 0.5)).columns[-1].cells) == ["0.50x", "2.00x"]


def test_the_json_gives_the_count_and_each_ways_seconds():
    rows = [{"tokens": 16, "stock": (1.0,), "sharded": (2,)}, {"tokens": 32, "stock": (1.0,), "sharded": (0.5,)}]
    assert as_json(found_with(2, 0.5)) == {"break_even_tokens": 32, "seconds": rows}


def test_both_timed_ways_do_the_whole_work():
    generator = torch.Generator().manual_seed(0)
    terms, residual, weight = (torch.randn(size, generator=generator) for size in ((3, 7, 8), (7, 8), (8,)))

    def both(rank):
        shard = pad_and_shard(residual, rank.group).clone()
        sharded = sharded_step(rank, terms[rank.index], shard, weight)
        return sharded, stock_step(rank, terms[rank.index], residual, weight)

    total = terms.double().sum(0) + residual
    expected = (total * total.square().mean(-1, keepdim=True).add(1e-6).rsqrt() * weight).float()
    with RankPool(3, "cpu") as pool:
        for outputs in pool.run(both):
            torch.testing.assert_close(outputs, (expected, expected))


def test_every_count_is_measured_both_ways(capsys):
    break_even(8, ranks=2, rounds=2, device="cpu", dtype=Dtype.bfloat16, json=True)
    printed = json.loads(capsys.readouterr().out)
    assert [row["tokens"] for row in printed["seconds"]] == list(TOKEN_COUNTS)
    assert {len(row[way]) for row in printed["seconds"] for way in ("stock", "sharded")} == {2}


def test_one_rank_is_refused():
    with pytest.raises(ValueError, match="--ranks 2 or more"):
        break_even(8, ranks=1, rounds=1, device="cpu", dtype=Dtype.bfloat16, json=False)
