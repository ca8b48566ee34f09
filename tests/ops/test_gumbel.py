"""The hashed noise, against the mmh3 package and the distributions that it should follow."""

import struct
from itertools import product

import mmh3
import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_ascend_vit.ops.gumbel import gumbel_noise, murmur3, to_gumbel, token_hashes

SEEDS = [0, 1, -1, 2**31, 2**32 - 1, 2**32, -(2**32), 2**63 - 1, -(2**63), 0x0123456789ABCDEF]
POSITIONS = [0, 1, 2**20, 2**32 - 1]
EDGE_WORDS = [0, 1, 2**31 - 1, 2**31, 2**32 - 1]
DRAWS = 40_000
COUNT, FIXED = torch.arange(DRAWS), torch.full((DRAWS,), 7)


def edge_rows():
    return torch.tensor(list(product(SEEDS, POSITIONS))).unbind(1)


@pytest.mark.parametrize("length", [1, 2, 3, 4])
def test_murmur3_matches_mmh3(length):
    random = torch.randint(2**32, (2000, length), generator=torch.Generator().manual_seed(length))
    keys = torch.cat([torch.tensor(list(product(EDGE_WORDS, repeat=length))), random])
    expected = [mmh3.hash(struct.pack(f"<{length}I", *key), signed=False) for key in keys.tolist()]
    assert murmur3(*keys.unbind(1)).tolist() == expected


@pytest.mark.parametrize(("rows", "vocab_size"), [(list(product(SEEDS, POSITIONS)), 50), ([(-5, 9)], 151_936)])
def test_the_key_is_seed_position_and_token(rows, vocab_size):
    expected = [
        [mmh3.hash(struct.pack("<qII", *row, token), signed=False) for token in range(vocab_size)] for row in rows
    ]
    assert token_hashes(*torch.tensor(rows).unbind(1), vocab_size).tolist() == expected


def test_no_step_overflows_or_needs_a_dtype_that_a_device_may_lack():
    dtypes, largest = set(), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket.__name__.rstrip("_") in ("mul", "add"):
                largest.append(func(args[0].double(), *args[1:]).abs().max().item())
            result = func(*args, **(kwargs or {}))
            dtypes.add(result.dtype)
            return result

    rows = edge_rows()
    with Watch():
        gumbel_noise(*rows, 1000)
    assert dtypes == {torch.int64, torch.float32}
    assert 2**62 < max(largest) < 2**63


def test_noise_is_finite_and_ordered_at_both_ends():
    noise = to_gumbel(torch.tensor([0, 1, 2, 2**31, 2**32 - 2**9, 2**32 - 2**7, 2**32 - 1]))
    assert noise[0].item() == pytest.approx(33 * np.log(2))
    assert noise[-1].item() == pytest.approx(-np.log(24 * np.log(2)))
    assert (noise.diff()[:-1] < 0).all()


def test_noise_matches_float64_where_it_can_win():
    hashes = torch.logspace(0, 31, 5000, base=2).long()
    expected = stats.gumbel_r.isf(hashes.numpy() / 2**32)
    np.testing.assert_allclose(to_gumbel(hashes), expected, rtol=0, atol=2e-6)


def test_a_row_of_noise_is_gumbel():
    noise = gumbel_noise(torch.tensor([3]), torch.tensor([0]), 151_936)[0]
    assert stats.kstest(noise, "gumbel_r").pvalue > 0.01


@pytest.mark.parametrize(
    ("seeds", "positions"),
    [(COUNT, FIXED), (COUNT << 32, FIXED), (-COUNT, FIXED), (FIXED, COUNT), (COUNT, COUNT)],
    ids=["seeds", "high-seeds", "negative-seeds", "positions", "both"],
)
def test_draws_follow_the_softmax(seeds, positions):
    logits = torch.linspace(0, -5, 40)
    logits[::5] = -torch.inf
    counts = (logits + gumbel_noise(seeds, positions, 40)).argmax(1).bincount(minlength=40)
    possible = logits.isfinite()
    assert counts[~possible].sum() == 0
    assert stats.chisquare(counts[possible], DRAWS * logits[possible].double().softmax(0)).pvalue > 0.001


@pytest.mark.parametrize(("seed_step", "position_step"), [(1, 0), (0, 1), (1, -1)])
def test_neighbouring_draws_are_independent(seed_step, position_step):
    """The choices of a request with n > 1 have neighbouring seeds."""
    seeds, positions = 2 * COUNT, 2 * COUNT.flip(0) + 1
    first = gumbel_noise(seeds, positions, 8).argmax(1)
    second = gumbel_noise(seeds + seed_step, positions + position_step, 8).argmax(1)
    assert stats.chisquare((8 * first + second).bincount(minlength=64)).pvalue > 0.001


@pytest.mark.parametrize("positions", [torch.tensor([0, 1]), torch.tensor([0], dtype=torch.int32), torch.tensor(0)])
def test_bad_rows_are_refused(positions):
    with pytest.raises(ValueError, match=r"must both be int64 \[rows\], got torch.int64 \[1\] and"):
        gumbel_noise(torch.tensor([0]), positions, 4)
