// The kernels for AVX2, on eight lanes.
#ifdef __x86_64__
#include "target.h"

VIT_BEGIN_TARGET("avx2,fma,f16c")
#include "gelu.h"
#include "layer_norm.h"
#include "resize.h"
#include "rotary.h"

namespace vit {
namespace {

struct Avx2 : Vectors<8> {
  using Vectors::read;
  using Vectors::write;

  // AVX2 has no masks for 16-bit lanes. Half a vector, the tail of head size 72, is still one move.
  static void read(Floats& lanes, const void* from, Part part) {
    if (part.count != kLanes / 2) return Vectors::read(lanes, from, part);
    lanes = _mm256_zextps128_ps256(_mm_loadu_ps(static_cast<const float*>(from)));
  }
  static void read(Shorts& lanes, const void* from, Part part) {
    if (part.count != kLanes / 2) return Vectors::read(lanes, from, part);
    lanes = (Shorts)_mm_loadu_si64(from);
  }

  static void write(void* to, Floats lanes, Part part) {
    if (part.count != kLanes / 2) return Vectors::write(to, lanes, part);
    _mm_storeu_ps(static_cast<float*>(to), _mm256_castps256_ps128(lanes));
  }
  static void write(void* to, Shorts lanes, Part part) {
    if (part.count != kLanes / 2) return Vectors::write(to, lanes, part);
    _mm_storeu_si64(to, (__m128i)lanes);
  }

  static Floats widen(Shorts x, BFloat16) { return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)x) << 16); }
  static Floats widen(Shorts x, Float16) { return _mm256_cvtph_ps((__m128i)x); }

  static Shorts narrow(Floats x, BFloat16) {
    const __m256i bits = (__m256i)bfloat16_bits(x);
    return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
  }
  static Shorts narrow(Floats x, Float16) { return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

  static float add_lanes(Floats x) {
    const __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    const __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
  }
};

struct Avx2Sums {
  __m256i low, high;

  explicit Avx2Sums(int32_t initial) : low(_mm256_set1_epi32(initial)), high(low) {}

  void add(Bytes a, Bytes b, const int16_t* weights) {
    int32_t both;
    std::memcpy(&both, weights, sizeof both);
    const __m256i pair = _mm256_set1_epi32(both);
    const auto products = [&](__m128i zipped) { return _mm256_madd_epi16(_mm256_cvtepu8_epi16(zipped), pair); };
    low = _mm256_add_epi32(low, products(_mm_unpacklo_epi8((__m128i)a, (__m128i)b)));
    high = _mm256_add_epi32(high, products(_mm_unpackhi_epi8((__m128i)a, (__m128i)b)));
  }

  Bytes bytes(int shift) const {
    const __m256i count = _mm256_set1_epi32(shift);
    const __m256i shorts = _mm256_packs_epi32(_mm256_srav_epi32(low, count), _mm256_srav_epi32(high, count));
    const __m128i mixed = _mm_packus_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
    return (Bytes)_mm_shuffle_epi32(mixed, _MM_SHUFFLE(3, 1, 2, 0));  // the packs work within each half
  }
};

}  // namespace

void resize_into_patches_avx2(ResizeArgs args) { resize_into_patches<Avx2Sums>(args); }

const Kernels kAvx2Kernels = {mrope<Avx2>, rotary_pack<Avx2>, add_layer_norm<Avx2>, gelu<Avx2>,
                              resize_into_patches_avx2};

}  // namespace vit
VIT_END_TARGET
#endif
