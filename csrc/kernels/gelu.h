// GELU in its tanh form, for linear layers that belong to the host and so cannot have it in their epilogue.
#pragma once

#include "simd.h"

namespace vit {
namespace {

constexpr float kMaxPower = 126;

// 2^x to fp32's precision, for |x| <= kMaxPower.
template <class V>
typename V::Floats exp2(typename V::Floats x) {
  using Floats = typename V::Floats;
  // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias added.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Floats rounded = x + kRounder, fraction = x - (rounded - kRounder);
  Floats series = Floats{} + 1;  // Taylor's
  VIT_UNROLLED_FOR (int n = 6; n > 0; --n) series = 1 + series * (fraction * (std::numbers::ln2_v<float> / n));
  return series * (Floats)((typename V::Words)rounded << 23);
}

// x (1 + tanh(u)) / 2 is x / (1 + e^(-2u)), which does not cancel for negative x.
template <class V, class T>
VIT_KERNEL void gelu_rows(const GeluArgs args, int64_t begin, int64_t end) {
  using Floats = typename V::Floats;
  constexpr double kLinear = -2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi * std::numbers::log2e;
  for (int64_t row = begin; row < end; ++row) {
    T* values = args.x.at<T>(row);
    for_vectors<V>(0, args.width, [&](int64_t i, auto lanes) {
      const Floats x = load<V>(values + i, lanes);
      const Floats power = x * (float(kLinear) + float(kLinear * 0.044715) * x * x);
      const Floats result = x / (1 + exp2<V>(power < -kMaxPower / 2 ? Floats{} - kMaxPower / 2 : power));
      store<V>(values + i, power > kMaxPower ? Floats{} : result, lanes);
    });
  }
}

template <class V>
void gelu(const GeluArgs& args, int64_t begin, int64_t end) {
  with_type(args.x.dtype, [&]<class T>(T) { gelu_rows<V, T>(args, begin, end); });
}

}  // namespace
}  // namespace vit
