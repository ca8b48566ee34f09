// Sixteen lanes, with masks for the tails.
#pragma once

#include "simd.h"

namespace vit {
namespace {

struct Avx512 : Vectors<16> {
  using Vectors::read;
  using Vectors::write;

  static __mmask16 mask(Part part) { return (1u << part.count) - 1; }

  static void read(Floats& lanes, const void* from, Part part) { lanes = _mm512_maskz_loadu_ps(mask(part), from); }
  static void read(Shorts& lanes, const void* from, Part part) {
    lanes = (Shorts)_mm256_maskz_loadu_epi16(mask(part), from);
  }

  static void write(void* to, Floats lanes, Part part) { _mm512_mask_storeu_ps(to, mask(part), lanes); }
  static void write(void* to, Shorts lanes, Part part) { _mm256_mask_storeu_epi16(to, mask(part), (__m256i)lanes); }

  static Floats widen(Shorts x, BFloat16) { return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)x) << 16); }
  static Floats widen(Shorts x, Float16) { return _mm512_cvtph_ps((__m256i)x); }

  static Shorts narrow(Floats x, BFloat16) { return (Shorts)_mm512_cvtepi32_epi16((__m512i)bfloat16_bits(x)); }
  static Shorts narrow(Floats x, Float16) { return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

  static float add_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
};

}  // namespace
}  // namespace vit
