// Moves rows of bf16 into and out of the layouts that attention's dot products read.
//
// vdpbf16ps multiplies pairs of bf16, so the unit of every layout is the pair: two neighbours along the summed axis.
#pragma once

#include "simd_avx512.h"

namespace vit {
namespace {

using Pair = uint32_t;
using Floats = Avx512::Floats;
using Pairs = Avx512::Words;
constexpr int kLanes = Avx512::kLanes;

constexpr int64_t ceil_div(int64_t x, int64_t y) { return (x + y - 1) / y; }
constexpr int64_t round_up(int64_t x, int64_t y) { return ceil_div(x, y) * y; }

// Rows of one head of a tensor.
template <class T>
struct Rows {
  T* first;
  int64_t stride, count, width;

  T* operator[](int64_t row) const { return first + row * stride; }
  Rows slice(int64_t begin, int64_t max_count) const {
    return {(*this)[begin], stride, std::min(max_count, count - begin), width};
  }
  // Which of the 32 columns from `column` exist.
  __mmask32 mask(int64_t column) const { return (1ull << std::clamp<int64_t>(width - column, 0, 32)) - 1; }
  // Those columns, with zeros past the width and past the last row.
  __m512i load(int64_t row, int64_t column) const {
    return row < count ? _mm512_maskz_loadu_epi16(mask(column), (*this)[row] + column) : __m512i{};
  }
};

// Pair i is 16-bit element start + step * i of a, then the same element of b.
template <int start, int step>
Pairs zip_elements(__m512i a, __m512i b) {
  const Pairs element = Pairs{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * step + start;
  return (Pairs)_mm512_permutex2var_epi16(a, (__m512i)(element | (element + 32) << 16), b);
}

inline Pairs truncate_to_pairs(Floats a, Floats b) { return zip_elements<1, 2>((__m512i)a, (__m512i)b); }

inline Pairs round_to_pairs(Floats a, Floats b) {
  return zip_elements<0, 1>(_mm512_castsi256_si512((__m256i)_mm512_cvtneps_pbh(a)),
                            _mm512_castsi256_si512((__m256i)_mm512_cvtneps_pbh(b)));
}

// Zipping the top half with the bottom half rotates the 8 bits of (row, column) by one. Four times is a transpose.
[[gnu::always_inline]] inline void transpose(__m512i (&square)[kLanes]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = (__m512i)((Pairs)low + 8);
  VIT_UNROLLED_FOR (int round = 0; round < 4; ++round) {
    __m512i zipped[kLanes];
    VIT_UNROLLED_FOR (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = _mm512_permutex2var_epi32(square[i], low, square[i + kLanes / 2]);
      zipped[2 * i + 1] = _mm512_permutex2var_epi32(square[i], high, square[i + kLanes / 2]);
    }
    VIT_UNROLLED_FOR (int i = 0; i < kLanes; ++i) square[i] = zipped[i];
  }
}

// To [pair of columns][vector], with one query a lane. Lanes past the last query are zero.
inline void pack_queries(Rows<const BFloat16> queries, int64_t vectors, Pairs* packed) {
  const int64_t pairs = ceil_div(queries.width, 2);
  for (int64_t vector = 0; vector < vectors; ++vector) {
    for (int64_t pair = 0; pair < pairs; pair += kLanes) {
      __m512i square[kLanes];
      VIT_UNROLLED_FOR (int i = 0; i < kLanes; ++i) square[i] = queries.load(vector * kLanes + i, 2 * pair);
      transpose(square);
      VIT_UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
        if (pair + i < pairs) packed[(pair + i) * vectors + vector] = (Pairs)square[i];
      }
    }
  }
}

// From fp32 [column][vector] back to rows, dividing each query's lane by its total.
inline void unpack_outputs(const Floats* outputs, const Floats* totals, int64_t vectors, Rows<BFloat16> out) {
  for (int64_t vector = 0; vector < vectors; ++vector) {
    const Floats scale = 1 / totals[vector];
    for (int64_t column = 0; column < out.width; column += 2 * kLanes) {
      const auto scaled = [&](int64_t i) { return i < out.width ? outputs[i * vectors + vector] * scale : Floats{}; };
      __m512i square[kLanes];
      VIT_UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
        square[i] = (__m512i)round_to_pairs(scaled(column + 2 * i), scaled(column + 2 * i + 1));
      }
      transpose(square);
      VIT_UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
        const int64_t row = vector * kLanes + i;
        if (row < out.count) _mm512_mask_storeu_epi16(out[row] + column, out.mask(column), square[i]);
      }
    }
  }
}

// To [key][pair of columns]. Padding repeats the last key, so that it cannot change a query's highest score.
// Writes up to one vector past the end.
inline void pack_keys(Rows<const BFloat16> keys, int64_t padded_count, Pair* packed) {
  const int64_t pairs = ceil_div(keys.width, 2);
  for (int64_t key = 0; key < padded_count; ++key) {
    for (int64_t pair = 0; pair < pairs; pair += kLanes) {
      _mm512_storeu_si512(packed + key * pairs + pair, keys.load(std::min(key, keys.count - 1), 2 * pair));
    }
  }
}

// To [pair of keys][column], padded with zeros. Writes up to two vectors past the end.
inline void pack_values(Rows<const BFloat16> values, int64_t padded_width, Pair* packed) {
  for (int64_t key = 0; key < values.count; key += 2, packed += padded_width) {
    for (int64_t column = 0; column < padded_width; column += 2 * kLanes) {
      const __m512i even = values.load(key, column), odd = values.load(key + 1, column);
      _mm512_storeu_si512(packed + column, (__m512i)zip_elements<0, 1>(even, odd));
      _mm512_storeu_si512(packed + column + kLanes, (__m512i)zip_elements<kLanes, 1>(even, odd));
    }
  }
}

}  // namespace
}  // namespace vit
