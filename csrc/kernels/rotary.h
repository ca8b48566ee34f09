// The language model's mrope and the tower's 2-D rotary, on one rotation.
#pragma once

#include "simd.h"

namespace vit {
namespace {

// Rotates column i with column half + i. read(column, lanes) gives the head's values, and may read from `out`.
template <class V, class T, class Read>
[[gnu::always_inline]] inline void rotate(Read read, const float* cos_sin, int64_t half, T* out) {
  for_vectors<V>(0, half, [&](int64_t i, auto lanes) {
    const auto cos = load<V>(cos_sin + i, lanes), sin = load<V>(cos_sin + half + i, lanes);
    const auto low = read(i, lanes), high = read(half + i, lanes);
    store<V>(out + i, low * cos - high * sin, lanes);
    store<V>(out + half + i, high * cos + low * sin, lanes);
  });
}

// Rotates the first 2 * half columns of a head and passes on the rest, bit for bit.
template <class V, class T>
void rotate_head(const T* in, const float* cos_sin, int64_t half, int64_t size, T* out) {
  rotate<V>([&](int64_t i, auto lanes) { return load<V>(in + i, lanes); }, cos_sin, half, out);
  if (size > 2 * half && out != in) std::memcpy(out + 2 * half, in + 2 * half, (size - 2 * half) * sizeof(T));
}

template <class V, class T>
float sum_of_squares(const T* in, int64_t size) {
  Sum<V> squares;
  for_vectors<V>(0, size, [&](int64_t i, auto lanes) {
    const auto x = load<V>(in + i, lanes);
    squares.add(x * x);
  });
  return squares.total();
}

template <class V, class T>
void normalize_and_rotate_head(const T* in, const float* weight, float scale, const float* cos_sin, int64_t half,
                               int64_t size, T* out) {
  const auto normed = [&](int64_t i, auto lanes) {
    return load<V>(in + i, lanes) * (load<V>(weight + i, lanes) * scale);
  };
  rotate<V>(normed, cos_sin, half, out);
  for_vectors<V>(2 * half, size, [&](int64_t i, auto lanes) { store<V>(out + i, normed(i, lanes), lanes); });
}

// The hardware's prefetcher loses track of a loop that jumps between the halves of each head.
template <class T>
void prefetch(const T* first, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(first + i);
}

// Which of a token's three positions drives a frequency.
inline int frequency_axis(const MropeArgs& args, int64_t frequency) {
  const auto& sections = args.sections;
  if (args.interleaved) return frequency / 3 < sections[frequency % 3] ? frequency % 3 : 0;
  return (frequency >= sections[0]) + (frequency >= sections[0] + sections[1]);
}

// Blends a token's three rows of the table into one fp32 row, which all its heads share.
template <class V, class Table>
void look_up(const MropeArgs& args, int64_t token, const float* axes, float* cos_sin) {
  const auto row = [&](int axis) { return args.table.at<Table>(args.positions[token][axis]); };
  const Table *time = row(0), *height = row(1), *width = row(2);
  for_vectors<V>(0, args.rotary_size, [&](int64_t i, auto lanes) {
    const auto axis = load<V>(axes + i, lanes);
    const auto t = load<V>(time + i, lanes), h = load<V>(height + i, lanes), w = load<V>(width + i, lanes);
    store<V>(cos_sin + i, axis == 0 ? t : axis == 1 ? h : w, lanes);
  });
}

template <class V, class T>
VIT_KERNEL void mrope_rows(const MropeArgs& args, int64_t begin, int64_t end) {
  const int64_t size = args.head_size, half = args.rotary_size / 2;
  const float eps = args.eps;

  float* const cos_sin =
      thread_scratch<float>(4 * half + 2 * size + std::max(args.operands[0].heads, args.operands[1].heads));
  float* const axes = cos_sin + 2 * half;
  float* const weights[] = {axes + 2 * half, axes + 2 * half + size};
  float* const scales = weights[1] + size;
  for (int64_t i = 0; i < half; ++i) axes[i] = axes[half + i] = frequency_axis(args, i);
  for (int which : {0, 1}) {
    const Input<1>& weight = args.operands[which].norm_weight;
    if (!weight.data) continue;
    with_type_or_float<T>(weight.dtype, [&]<class Weight>(Weight) {
      for_vectors<V>(0, size, [&](int64_t i, auto lanes) {
        store<V>(weights[which] + i, load<V>(weight.at<Weight>() + i, lanes) + args.norm_weight_offset, lanes);
      });
    });
  }

  for (int64_t token = begin; token < end; ++token) {
    const int64_t next = std::min(token + 1, end - 1);
    with_type_or_float<T>(args.table.dtype, [&]<class Table>(Table) { look_up<V, Table>(args, token, axes, cos_sin); });
    for (int which : {0, 1}) {
      const MropeOperand x = args.operands[which];  // a copy, which the stores cannot alias
      // All heads first: one head's sum, root and division are a long chain that its rotation would wait for.
      for (int64_t head = 0; x.norm_weight.data && head < x.heads; ++head) {
        scales[head] = 1 / std::sqrt(sum_of_squares<V>(x.in.at<T>(token, head), size) / size + eps);
      }
      for (int64_t head = 0; head < x.heads; ++head) {
        prefetch(x.in.at<T>(next, head), size);
        const T* in = x.in.at<T>(token, head);
        T* out = x.out.at<T>(token, head);
        if (x.norm_weight.data) {
          normalize_and_rotate_head<V>(in, weights[which], scales[head], cos_sin, half, size, out);
        } else {
          rotate_head<V>(in, cos_sin, half, size, out);
        }
      }
    }
  }
}

template <class V, class T>
VIT_KERNEL void rotary_pack_rows(const RotaryPackArgs args, int64_t begin, int64_t end) {
  const int64_t size = args.size, padding = args.padded_size - size;
  for (int64_t patch = begin; patch < end; ++patch) {
    const float* cos_sin = args.cos_sin.at<float>(patch);
    for (int64_t window = 0; window < args.windows; ++window) {
      const int64_t first = std::min(window * args.heads / args.windows, args.heads - args.window_heads);
      for (int64_t which = 0; which < 3; ++which) {
        const int64_t half = which < 2 ? size / 2 : 0;  // V is not rotated
        for (int64_t head = 0; head < args.window_heads; ++head) {
          T* out = args.out.at<T>(window, patch, which, head);
          rotate_head<V>(args.qkv.at<T>(patch, which, first + head), cos_sin, half, size, out);
          if (padding) std::memset(out + size, 0, padding * sizeof(T));
        }
      }
    }
  }
}

template <class V>
void mrope(const MropeArgs& args, int64_t begin, int64_t end) {
  with_type(args.operands[0].in.dtype, [&]<class T>(T) { mrope_rows<V, T>(args, begin, end); });
}

template <class V>
void rotary_pack(const RotaryPackArgs& args, int64_t begin, int64_t end) {
  with_type(args.qkv.dtype, [&]<class T>(T) { rotary_pack_rows<V, T>(args, begin, end); });
}

}  // namespace
}  // namespace vit
