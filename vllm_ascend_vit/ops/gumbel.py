"""Gumbel noise from MurmurHash3 (x86, 32-bit) instead of a device's random generator.

A word is an int64 in [0, 2**32). No step overflows, so nothing depends on how a device wraps or saturates. torch_npu
has a kernel for `>>` but none for `bitwise_right_shift`.
"""

import torch
from torch import Tensor

WORD = 2**32
MASK = WORD - 1
# A hash of zero counts as half a step. The largest hashes round to one in float32, and count as the float below it.
UNIFORM_RANGE = (2.0**-33, 1 - 2.0**-24)


def gumbel_noise(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """Standard Gumbel noise, float32 [rows, vocab_size], for int64 `seeds` and `positions` of shape [rows].

    The argmax of logits plus noise is a draw from the logits' softmax.
    """
    return to_gumbel(token_hashes(seeds, positions, vocab_size))


def token_hashes(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """[rows, vocab_size]: the hash of 16 little-endian bytes, 8 of seed, 4 of position and 4 of token id."""
    if not (seeds.dtype == positions.dtype == torch.int64 and seeds.ndim == 1 and seeds.shape == positions.shape):
        got = " and ".join(f"{each.dtype} {list(each.shape)}" for each in (seeds, positions))
        raise ValueError(f"seeds and positions must both be int64 [rows], got {got}")
    row_words = ((each & MASK).unsqueeze(1) for each in (seeds, seeds >> 32, positions))
    # With the token id last, only the last word and the final mix are computed for every element.
    return murmur3(*row_words, torch.arange(vocab_size, device=seeds.device))


def murmur3(*words: Tensor) -> Tensor:
    """MurmurHash3 with seed 0 of one or more words, which broadcast against each other."""
    state = words[0].new_zeros(())
    for word in words:
        scrambled = _multiply(_rotate(_multiply(word, 0xCC9E2D51), 15), 0x1B873593)
        state = _rotate(scrambled ^ state, 13).mul_(5).add_(0xE6546B64).bitwise_and_(MASK)
    state ^= 4 * len(words)
    state = _multiply(_fold(state, 16), 0x85EBCA6B)
    state = _multiply(_fold(state, 13), 0xC2B2AE35)
    return _fold(state, 16)


def to_gumbel(hashes: Tensor) -> Tensor:
    """Finite for every hash, from -2.8 to 22.9.

    Large noise decides the draw, so it comes from the uniforms near zero, where float32 keeps every bit of the hash.
    """
    uniform = hashes.to(torch.float32).mul_(1 / WORD).clamp_(*UNIFORM_RANGE)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _multiply(word: Tensor, factor: int) -> Tensor:
    # The factor's signed form gives the same low word, and keeps the product within int64.
    return (word * (factor if factor < WORD // 2 else factor - WORD)).bitwise_and_(MASK)


def _rotate(word: Tensor, bits: int) -> Tensor:
    return _multiply(word, 2**bits).bitwise_xor_(word >> (32 - bits))


def _fold(word: Tensor, bits: int) -> Tensor:
    return word.bitwise_xor_(word >> bits)
