// One block of queries against one block of keys, on AVX-512's bf16 dot product.
//
// Scores are held transposed, one query a lane, so softmax never works across lanes and the head size needs no padding.
// Every other vector instruction delays a dot product, so softmax is kept short:
//
// - There is no running maximum. A weight is 2^((score - reference) * scale), and bf16 has fp32's range, so any
//   reference will do that keeps the weights from overflowing or vanishing. It starts at zero. Only when a key block's
//   total falls out of range does the reference move to that block's highest score, and the block is done again.
// - So scores need not wait for their block: they turn into weights in the registers that summed them.
// - The totals add up the weights as rounded to bf16, so a key that dominates comes out exact.
#pragma once

#include "attention_packing.h"

namespace vit {
namespace {

// Keys between the two matmuls. Their weights for one query block take 128 bytes each, and should stay in L1.
constexpr int kKeyBlock = 128;

// Rows of a register tile, by the vectors of queries across it. At least 12 sums keep both pipes full.
constexpr int key_tile(int vectors) { return vectors > 2 ? 4 : 8; }
constexpr int value_tile(int vectors) { return vectors > 2 ? 6 : 12; }
// Wide value tiles cover the columns in steps of kValueStep, and narrow ones do the rest.
constexpr int kValueStep = 12, kNarrowValueTile = 4;
constexpr int kKeyPadding = 8;

// The range of a key block's total: far enough inside fp32's that products with values neither overflow nor vanish.
constexpr float kMinTotal = 0x1p-60f, kMaxTotal = 0x1p60f;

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
  Floats references[kMaxVectors];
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

// Both matmuls: tile[row][v] = the sum over i of dot(scalars[row * row_stride + i * step], vectors[i][v]).
template <int Height, int Vectors>
[[gnu::always_inline]] inline void multiply(Floats (&tile)[Height][Vectors], const Pair* scalars, int64_t row_stride,
                                            int64_t step, const Pairs* vectors, int64_t depth) {
  VIT_UNROLLED_FOR (int row = 0; row < Height; ++row) {
    VIT_UNROLLED_FOR (int v = 0; v < Vectors; ++v) tile[row][v] = Floats{};
  }
  const Pairs* const end = vectors + depth * Vectors;
  do {
    VIT_UNROLLED_FOR (int row = 0; row < Height; ++row) {
      VIT_UNROLLED_FOR (int v = 0; v < Vectors; ++v)
        tile[row][v] = dot(tile[row][v], vectors[v], scalars[row * row_stride]);
    }
    scalars += step;
    vectors += Vectors;
  } while (vectors != end);
}

// Writes the weights as [pair of keys][vector], and each query's total of them.
template <int Vectors>
[[gnu::noinline]] void weigh_keys(const HeadShape shape, const QueryBlock& block, const KeyBlock keys, Pairs* weights,
                                  Floats* totals) {
  constexpr int kTile = key_tile(Vectors);
  Floats sums[Vectors] = {};
  for (int64_t key = 0; key < keys.count; key += kTile) {
    Floats scores[kTile][Vectors];
    multiply(scores, keys.keys + key * shape.pairs, shape.pairs, 1, block.queries, shape.pairs);
    VIT_UNROLLED_FOR (int row = 0; row < kTile; row += 2) {
      VIT_UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
        // Subtracting first makes the highest score exactly zero, however large it is.
        const Floats even = exp2_for_truncation((scores[row][v] - block.references[v]) * shape.scale);
        const Floats odd = exp2_for_truncation((scores[row + 1][v] - block.references[v]) * shape.scale);
        const Pairs pair = truncate_to_pairs(even, odd);
        sums[v] = dot(sums[v], pair, keys.ones[key / 2 + row / 2]);
        *weights++ = pair;
      }
    }
  }
  VIT_UNROLLED_FOR (int v = 0; v < Vectors; ++v) totals[v] = sums[v];
}

// Raises each query's reference to its highest score in this key block, and rescales what it has summed so far.
template <int Vectors>
[[gnu::noinline]] void move_references(const HeadShape shape, QueryBlock& block, const KeyBlock keys, bool first) {
  constexpr int kTile = key_tile(Vectors);
  Floats highest[Vectors];
  for (int v = 0; v < Vectors; ++v) highest[v] = first ? Floats{} - INFINITY : block.references[v];
  for (int64_t key = 0; key < keys.count; key += kTile) {
    Floats scores[kTile][Vectors];
    multiply(scores, keys.keys + key * shape.pairs, shape.pairs, 1, block.queries, shape.pairs);
    VIT_UNROLLED_FOR (int row = 0; row < kTile; ++row) {
      VIT_UNROLLED_FOR (int v = 0; v < Vectors; ++v) highest[v] = _mm512_max_ps(highest[v], scores[row][v]);
    }
  }
  for (int v = 0; v < Vectors; ++v) {
    if (!first) {
      Floats factor = (block.references[v] - highest[v]) * shape.scale;
      for (int lane = 0; lane < kLanes; ++lane) factor[lane] = std::exp2(factor[lane]);
      block.totals[v] *= factor;
      for (int64_t column = 0; column < shape.columns; ++column) block.outputs[column * Vectors + v] *= factor;
    }
    block.references[v] = highest[v];
  }
}

// Adds weight * value to the outputs' columns [begin, end).
template <int Height, int Vectors>
[[gnu::noinline]] void add_values(const HeadShape shape, const KeyBlock keys, const Pairs* weights, int64_t begin,
                                  int64_t end, Floats* outputs) {
  for (int64_t column = begin; column < end; column += Height) {
    Floats sums[Height][Vectors];
    multiply(sums, keys.values + column, 1, shape.columns, weights, ceil_div(keys.count, 2));
    VIT_UNROLLED_FOR (int row = 0; row < Height; ++row) {
      VIT_UNROLLED_FOR (int v = 0; v < Vectors; ++v) outputs[(column + row) * Vectors + v] += sums[row][v];
    }
  }
}

template <int Vectors>
void attend_block(const HeadShape shape, QueryBlock& block, const KeyBlock keys, bool first, Pairs* weights) {
  static_assert(kKeyPadding % key_tile(Vectors) == 0 && kValueStep % value_tile(Vectors) == 0);
  Floats totals[Vectors];
  weigh_keys<Vectors>(shape, block, keys, weights, totals);

  // After the first block a small total is harmless: it is added to one that is large enough. NaN is out of range.
  __mmask16 in_range = 0xffff;
  for (const Floats& total : totals) {
    in_range = _mm512_mask_cmp_ps_mask(in_range, total, Floats{} + kMaxTotal, _CMP_LE_OQ);
    if (first) in_range = _mm512_mask_cmp_ps_mask(in_range, total, Floats{} + kMinTotal, _CMP_GE_OQ);
  }
  if (in_range != 0xffff) {
    move_references<Vectors>(shape, block, keys, first);
    weigh_keys<Vectors>(shape, block, keys, weights, totals);
  }

  for (int v = 0; v < Vectors; ++v) block.totals[v] += totals[v];
  const int64_t wide = shape.columns / kValueStep * kValueStep;
  add_values<value_tile(Vectors), Vectors>(shape, keys, weights, 0, wide, block.outputs);
  add_values<kNarrowValueTile, Vectors>(shape, keys, weights, wide, shape.columns, block.outputs);
}

}  // namespace
}  // namespace vit
