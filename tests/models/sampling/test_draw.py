"""One step's draws, against vLLM's own filters."""

from itertools import product

import pytest
import torch
from scipy import stats
from vllm import SamplingParams
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.cpu.sampler import _apply_min_p

from tests.support.observers import Observer
from vllm_ascend_vit.hosts.vllm.sampling import draw as module
from vllm_ascend_vit.hosts.vllm.sampling.draw import Draw, final_logits, force_draws

VOCAB = 300
MIXED = [
    Draw(seed, *settings)
    for seed, settings in enumerate(product([1, 0.01, 1.7], [0, 0.1, 1], [0, 1, 20, 10**6], [1, 0.83, 1e-9]))
]


def random_logits(rows, vocab_size=VOCAB):
    return 2 * torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(0))


def stock_logits(logits, draws):
    _, temperature, min_p, top_k, top_p = torch.tensor(draws).unbind(1)
    logits = logits / temperature[:, None]
    with torch.compiler.set_stance("force_eager"):
        _apply_min_p(logits, torch.arange(len(draws)), min_p)
    return apply_top_k_top_p_pytorch(logits, top_k.where(top_k > 0, VOCAB).clamp(max=VOCAB), top_p)


def drawn(logits, draws, positions):
    force_draws(logits, dict(enumerate(draws)), positions)
    assert logits.isfinite().sum(1).eq(1).all()
    return logits.argmax(1)


@pytest.mark.parametrize("floor", [-torch.inf, 4], ids=["whole", "mostly-masked"])
def test_the_distribution_is_vllms(floor):
    logits = random_logits(len(MIXED))
    logits[logits < floor] = -torch.inf
    expected = stock_logits(logits, MIXED).softmax(1)
    got = final_logits(logits, MIXED).softmax(1)
    assert torch.equal(got > 0, expected > 0)
    torch.testing.assert_close(got, expected)


def test_as_many_tied_tokens_are_kept_as_in_vllm():
    """Which of them it keeps is up to an unstable sort."""
    logits = random_logits(len(MIXED)).round()
    expected = stock_logits(logits, MIXED).softmax(1).count_nonzero(1)
    assert torch.equal(final_logits(logits, MIXED).softmax(1).count_nonzero(1), expected)


def test_top_p_drops_the_lower_ids_of_a_tie():
    kept = final_logits(torch.zeros(1, 256), [Draw(0, top_p=0.25)])[0].isfinite()
    assert kept.nonzero().flatten().tolist() == list(range(192, 256))


def test_draws_follow_that_distribution():
    rows = 8000
    logits, draws = random_logits(1).repeat(rows, 1), [Draw(seed, 1.5, 0.02, 40, 0.9) for seed in range(rows)]
    expected = stock_logits(logits[:1], draws[:1])[0].double().softmax(0)
    counts = drawn(logits, draws, torch.zeros(rows, dtype=torch.int64)).bincount(minlength=VOCAB)
    assert counts[expected == 0].sum() == 0
    assert stats.chisquare(counts[expected > 0], rows * expected[expected > 0]).pvalue > 0.001


def test_a_draw_does_not_depend_on_the_batch_or_its_passes(monkeypatch):
    logits, positions = random_logits(len(MIXED)), torch.arange(len(MIXED))
    alone = [drawn(logits[[row]], [draw], positions[[row]]).item() for row, draw in enumerate(MIXED)]
    monkeypatch.setattr(module, "LOGITS_A_PASS", 7 * VOCAB)
    assert drawn(logits, MIXED, positions).tolist() == alone


def test_other_rows_are_untouched():
    logits = random_logits(5)
    force_draws(logits, {3: Draw(0, 0.5, 0.1, 4, 0.5), 1: Draw(1)}, torch.arange(5))
    assert torch.equal(logits[::2], random_logits(5)[::2])
    assert logits[1::2].isfinite().sum(1).tolist() == [1, 1]


def test_a_full_batch_reads_nothing_back_and_takes_bounded_memory():
    # A meta tensor has no values, so any op that waits for the device raises.
    logits, positions = torch.empty(4 * len(MIXED), 151_936, device="meta"), torch.arange(4 * len(MIXED), device="meta")
    with Observer() as observer:
        force_draws(logits, dict(enumerate(4 * MIXED)), positions)
    assert 2**26 < observer.peak_bytes < 2**28


@pytest.mark.parametrize(("seed", "expected"), [(0, 0), (-2, -2), (2**63, -(2**63)), (2**64 + 5, 5)])
def test_seeds_count_by_their_low_64_bits(seed, expected):
    assert Draw.of(SamplingParams(seed=seed, top_k=-1)) == Draw(expected)


@pytest.mark.parametrize("options", [{}, {"seed": -1}, {"seed": 3, "temperature": 0}])
def test_unseeded_and_greedy_requests_have_no_draw(options):
    assert Draw.of(SamplingParams(**options)) is None
