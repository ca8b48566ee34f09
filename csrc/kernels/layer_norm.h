// Residual add and LayerNorm or RMSNorm in one trip to memory: the later passes over a row find it in the L1 cache.
#pragma once

#include "simd.h"

namespace vit {
namespace {

template <class V, class T, class Weight>
VIT_KERNEL void add_layer_norm_rows(const AddLayerNormArgs args, int64_t begin, int64_t end) {
  const int64_t width = args.width;
  const Weight *weight = args.weight.at<Weight>(), *bias = args.bias.at<Weight>();
  for (int64_t row = begin; row < end; ++row) {
    T *residual = args.residual.at<T>(row), *out = args.out.at<T>(row);
    const T* delta = args.delta.at<T>(row);

    Sum<V> values;
    for_vectors<V>(0, width, [&](int64_t i, auto lanes) {
      values.add(store<V>(residual + i, load<V>(residual + i, lanes) + load<V>(delta + i, lanes), lanes));
    });
    const float mean = bias ? values.total() / width : 0;

    // A pass of its own: E[x^2] - mean^2 would cancel to noise where the mean dwarfs the spread.
    Sum<V> squares;
    for_vectors<V>(0, width, [&](int64_t i, auto lanes) {
      const auto centered = keep<V>(load<V>(residual + i, lanes) - mean, lanes);
      squares.add(centered * centered);
    });
    const float scale = 1 / std::sqrt(squares.total() / width + args.eps);

    for_vectors<V>(0, width, [&](int64_t i, auto lanes) {
      const auto normed = (load<V>(residual + i, lanes) - mean) * scale;
      const auto shift = bias ? load<V>(bias + i, lanes) : typename V::Floats{};
      store<V>(out + i, normed * load<V>(weight + i, lanes) + shift, lanes);
    });
  }
}

template <class V>
void add_layer_norm(const AddLayerNormArgs& args, int64_t begin, int64_t end) {
  with_type(args.residual.dtype, [&]<class T>(T) {
    with_type_or_float<T>(args.weight.dtype,
                          [&]<class Weight>(Weight) { add_layer_norm_rows<V, T, Weight>(args, begin, end); });
  });
}

}  // namespace
}  // namespace vit
