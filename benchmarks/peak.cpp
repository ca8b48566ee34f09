// Issues independent bf16 dot products and nothing else. Returns the floating-point operations done.
#include <immintrin.h>

extern "C" double dot_products(long steps) {
  constexpr int kChains = 16;
  __m512 sums[kChains] = {};
  const __m512i ones = _mm512_set1_epi16(0x3f80);
  for (long step = 0; step < steps; ++step) {
#pragma GCC unroll kChains
    for (__m512& sum : sums) asm volatile("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(ones));
  }
  return 64.0 * kChains * steps;
}
