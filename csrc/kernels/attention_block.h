// One block of queries against one block of keys, on AVX-512's bf16 dot product.
//
// Scores are held transposed, one query a lane, so softmax never works across lanes and the head size needs no padding.
// Every other vector instruction delays a dot product, so softmax spends only nine on a vector of scores.
//
// Like torch, it rounds the weights to bf16 relative to the highest score so far, whose own weight is then exactly 1.
// Any nearby reference would avoid overflow and save the search, but has up to a fifth more error on peaked rows.
#pragma once

#include "attention_packing.h"

namespace vit {
namespace {

// Keys between the two matmuls. Their scores for one query block take 256 bytes each, and should stay in L1.
constexpr int kKeyBlock = 128;

// Rows of a register tile, by the vectors of queries across it. At least 12 sums keep both pipes full.
constexpr int key_tile(int vectors) { return vectors > 2 ? 4 : 8; }
constexpr int value_tile(int vectors) { return vectors > 2 ? 6 : 12; }
// Wide value tiles cover the columns in steps of kValueStep, and narrow ones do the rest.
constexpr int kValueStep = 12, kNarrowValueTile = 4;
constexpr int kKeyPadding = 8;

constexpr int kMaxVectors = kQueryBlock / kLanes;
static_assert(kMaxVectors == 4 && kKeyBlock % kKeyPadding == 0);

struct KeyBlock {
  int64_t count;
  Pair* keys;    // [key][pair of columns]
  Pair* values;  // [pair of keys][column]
  Pair* ones;    // [pair of keys]: 1 for a key, 0 for padding
};

struct QueryBlock {
  Pairs* queries;   // [pair of columns][vector]
  Floats* outputs;  // [column][vector]: the sum of weight * value
  Floats totals[kMaxVectors];
  Floats highest[kMaxVectors];
};

struct HeadShape {
  int64_t pairs;    // of a query or a key
  int64_t columns;  // of a value, padded to the narrow tile
  float scale;      // from a score to a power of two
};

inline Floats dot(Floats sum, Pairs vector, Pair scalar) {
  return _mm512_dpbf16_ps(sum, (__m512bh)vector, (__m512bh)_mm512_set1_epi32(scalar));
}

// 2^x, within 1e-4, plus half of bf16's last place: truncating the result rounds it to nearest at no cost.
inline Floats exp2_for_truncation(Floats x) {
  const Floats f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);  // x - floor(x)
  const Floats mantissa = ((0.07706704f * f + 0.22764498f) * f + 0.69511676f) * f + (1 + 0x1p-8f);
  return _mm512_scalef_ps(mantissa, x);
}

// 2^x to fp32's precision, for the rescaling, whose errors multiply from one key block to the next.
inline Floats exp2_precise(Floats x) {
  const Floats f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  Floats series = Floats{} + 1;  // Taylor's
  VIT_UNROLLED_FOR (int n = 6; n > 0; --n) series = 1 + series * (f * (std::numbers::ln2_v<float> / n));
  return _mm512_scalef_ps(series, x - f);
}

// Both matmuls: tile[row][v] = the sum over i of dot(scalars[row * row_stride + i * step], vectors[i][v]).
template <int Height, int Vectors, class Vector>
[[gnu::always_inline]] inline void multiply(Floats (&tile)[Height][Vectors], const Pair* scalars, int64_t row_stride,
                                            int64_t step, const Vector* vectors, int64_t depth) {
  VIT_UNROLLED_FOR (int row = 0; row < Height; ++row) {
    VIT_UNROLLED_FOR (int v = 0; v < Vectors; ++v) tile[row][v] = Floats{};
  }
  const Vector* const end = vectors + depth * Vectors;
  do {
    VIT_UNROLLED_FOR (int row = 0; row < Height; ++row) {
      VIT_UNROLLED_FOR (int v = 0; v < Vectors; ++v)
        tile[row][v] = dot(tile[row][v], (Pairs)vectors[v], scalars[row * row_stride]);
    }
    scalars += step;
    vectors += Vectors;
  } while (vectors != end);
}

// Writes the scores as [key][vector], and raises `highest` to each query's highest.
template <int Vectors>
[[gnu::noinline]] void score_keys(const HeadShape shape, const Pairs* queries, const KeyBlock keys, Floats* scores,
                                  Floats* __restrict highest) {
  constexpr int kTile = key_tile(Vectors);
  for (int64_t key = 0; key < keys.count; key += kTile) {
    Floats tile[kTile][Vectors];
    multiply(tile, keys.keys + key * shape.pairs, shape.pairs, 1, queries, shape.pairs);
    VIT_UNROLLED_FOR (int row = 0; row < kTile; ++row) {
      VIT_UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
        highest[v] = _mm512_max_ps(highest[v], tile[row][v]);
        *scores++ = tile[row][v];
      }
    }
  }
}

// Overwrites the scores with weights, as [pair of keys][vector]. The totals add up the weights as rounded, so that the
// rounding errors of the weighted sum and of its divisor largely cancel.
template <int Vectors>
[[gnu::noinline]] void weigh_scores(float scale, const KeyBlock keys, const Floats* __restrict highest, Floats* scores,
                                    Floats* __restrict totals) {
  Floats* weights = scores;
  for (int64_t pair = 0; 2 * pair < keys.count; ++pair, scores += 2 * Vectors) {
    const Pair ones = keys.ones[pair];
    VIT_UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
      // Subtracting before scaling makes the highest score exactly zero, however large it is.
      const Floats even = exp2_for_truncation((scores[v] - highest[v]) * scale);
      const Floats odd = exp2_for_truncation((scores[Vectors + v] - highest[v]) * scale);
      const Pairs both = truncate_to_pairs(even, odd);
      totals[v] = dot(totals[v], both, ones);
      *weights++ = (Floats)both;
    }
  }
}

// Rescales the outputs' columns [begin, end) and adds weight * value to them.
template <int Height, int Vectors>
[[gnu::noinline]] void add_values(const HeadShape shape, const KeyBlock keys, const Floats* weights,
                                  const Floats* rescale, int64_t begin, int64_t end, Floats* outputs) {
  for (int64_t column = begin; column < end; column += Height) {
    Floats tile[Height][Vectors];
    multiply(tile, keys.values + column, 1, shape.columns, weights, ceil_div(keys.count, 2));
    VIT_UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
      const Floats factor = rescale[v];
      VIT_UNROLLED_FOR (int row = 0; row < Height; ++row) {
        Floats& output = outputs[(column + row) * Vectors + v];
        output = output * factor + tile[row][v];
      }
    }
  }
}

// `scores` is scratch of kKeyBlock * Vectors.
template <int Vectors>
void attend_block(const HeadShape shape, QueryBlock& block, const KeyBlock keys, Floats* scores) {
  static_assert(kKeyPadding % key_tile(Vectors) == 0 && kValueStep % value_tile(Vectors) == 0);
  Floats rescale[Vectors];
  for (int v = 0; v < Vectors; ++v) rescale[v] = block.highest[v];
  score_keys<Vectors>(shape, block.queries, keys, scores, block.highest);
  for (int v = 0; v < Vectors; ++v) rescale[v] = exp2_precise((rescale[v] - block.highest[v]) * shape.scale);

  Floats totals[Vectors] = {};
  weigh_scores<Vectors>(shape.scale, keys, block.highest, scores, totals);
  for (int v = 0; v < Vectors; ++v) block.totals[v] = block.totals[v] * rescale[v] + totals[v];

  const int64_t wide = shape.columns / kValueStep * kValueStep;
  add_values<value_tile(Vectors), Vectors>(shape, keys, scores, rescale, 0, wide, block.outputs);
  add_values<kNarrowValueTile, Vectors>(shape, keys, scores, rescale, wide, shape.columns, block.outputs);
}

}  // namespace
}  // namespace vit
