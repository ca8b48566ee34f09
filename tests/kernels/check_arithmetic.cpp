// Checks the element-wise kernels against double, and the resize against plain integers. It needs no torch, so
// that it runs on emulated CPUs.
// Usage: check_arithmetic INSTRUCTION_SET, where that is the best set that the CPU should report.
#include <algorithm>
#include <cmath>
#include <complex>
#include <cstdio>
#include <random>
#include <string_view>

#include "../../csrc/kernels/kernels.h"

namespace {

using vit::Dtype;
using Row = std::vector<double>;

struct Format {
  const char* name;
  Dtype dtype;
  int mantissa_bits, exponent_bias;
};
constexpr Format kFormats[] = {{"float32", Dtype::kFloat32, 23, 127},
                               {"bfloat16", Dtype::kBFloat16, 7, 127},
                               {"float16", Dtype::kFloat16, 10, 15}};

// A contiguous matrix of random values from 1/16 to 4 in size, built from and read as raw bits.
class Matrix {
 public:
  Matrix(Format format, int64_t rows, int64_t width)
      : format_(format), width_(width), bytes_(format.dtype == Dtype::kFloat32 ? 4 : 2) {
    static std::mt19937 random;
    for (int64_t i = 0; i < rows * width; ++i) {
      uint32_t bits = (format.exponent_bias - 4 + random() % 6) << format.mantissa_bits;
      bits |= random() % (1u << format.mantissa_bits);
      bits |= random() % 2 << (8 * bytes_ - 1);
      for (int byte = 0; byte < bytes_; ++byte) memory_.push_back(bits >> 8 * byte);
    }
  }

  Row row(int64_t index) const {
    Row values;
    for (int64_t i = index * width_; i < (index + 1) * width_; ++i) {
      uint32_t bits = 0;
      for (int byte = 0; byte < bytes_; ++byte) bits |= uint32_t{memory_[i * bytes_ + byte]} << 8 * byte;
      const uint32_t sign = 1u << (8 * bytes_ - 1), one = 1u << format_.mantissa_bits;
      const int exponent = (bits & ~sign) / one;
      const double size = std::ldexp(bits % one + (exponent ? one : 0),
                                     std::max(exponent, 1) - format_.exponent_bias - format_.mantissa_bits);
      values.push_back(bits & sign ? -size : size);
    }
    return values;
  }

  // The row's largest error, as a fraction of one rounding plus fp32's error on terms of up to 32.
  double error(int64_t index, const Row& exact) const {
    const Row actual = row(index);
    double worst = 0;
    for (int64_t i = 0; i < width_; ++i) {
      const double allowed = std::ldexp(std::abs(exact[i]), -format_.mantissa_bits - 1) + 32 * 0x1p-22;
      worst = std::max(worst, std::abs(actual[i] - exact[i]) / allowed);
    }
    return worst;
  }

  // As a tensor whose leading axes step by the given numbers of rows.
  template <class Data, class... Rows>
  vit::Strided<Data, sizeof...(Rows) + 1> view(Rows... rows) {
    return {memory_.data(), format_.dtype, {rows * width_...}};
  }

 private:
  Format format_;
  int64_t width_;
  int bytes_;
  std::vector<uint8_t> memory_;
};

Row rotated(Row x, const Row& cos_sin) {
  const size_t half = cos_sin.size() / 2;
  for (size_t i = 0; i < half; ++i) {
    const auto turned = std::complex(x[i], x[half + i]) * std::complex(cos_sin[i], cos_sin[half + i]);
    x[i] = turned.real();
    x[half + i] = turned.imag();
  }
  return x;
}

Row normalized(Row x, const Row& weight, double weight_offset, double eps) {
  double squares = 0;
  for (double value : x) squares += value * value;
  for (size_t i = 0; i < x.size(); ++i) x[i] *= (weight[i] + weight_offset) / std::sqrt(squares / x.size() + eps);
  return x;
}

// The query is normed and written apart; the key is not normed and is written in place.
double mrope_error(const vit::Kernels& kernels, Format format, int64_t half) {
  const int64_t tokens = 2, heads = 3, size = 2 * half + half % 5, third = half / 3;
  const std::array<int64_t, 3> positions[] = {{0, 3, 1}, {4, 2, 3}};
  Matrix query(format, tokens * heads, size), key(format, tokens * heads, size), out = query, key_before = key;
  Matrix table(format, 5, 2 * half), weight(format, 1, size);
  const bool interleaved = half % 2;
  kernels.mrope(
      {.positions = positions,
       .operands = {{{query.view<const void>(heads, 1), out.view<void>(heads, 1), heads, weight.view<const void>()},
                     {key.view<const void>(heads, 1), key.view<void>(heads, 1), heads, {}}}},
       .table = table.view<const void>(1),
       .head_size = size,
       .rotary_size = 2 * half,
       .sections = {half - 2 * third, third, third},
       .interleaved = interleaved,
       .norm_weight_offset = 1,
       .eps = 0.125},
      0, tokens);

  double worst = 0;
  for (int64_t row = 0; row < tokens * heads; ++row) {
    Row cos_sin = table.row(positions[row / heads][0]);
    for (int axis : {1, 2}) {
      const Row source = table.row(positions[row / heads][axis]);
      for (int64_t n = 0; n < third; ++n) {
        const int64_t i = interleaved ? 3 * n + axis : half - (3 - axis) * third + n;
        cos_sin[i] = source[i];
        cos_sin[half + i] = source[half + i];
      }
    }
    worst = std::max({worst, out.error(row, rotated(normalized(query.row(row), weight.row(0), 1, 0.125), cos_sin)),
                      key.error(row, rotated(key_before.row(row), cos_sin))});
  }
  return worst;
}

// Three heads go into two windows of two, which share the middle one.
double rotary_pack_error(const vit::Kernels& kernels, Format format, int64_t half) {
  const int64_t patches = 2, size = 2 * half, padded_size = size + half % 4;
  Matrix qkv(format, patches * 9, size), cos_sin(kFormats[0], patches, size), out(format, patches * 12, padded_size);
  kernels.rotary_pack({.qkv = qkv.view<const void>(9, 3, 1),
                       .cos_sin = cos_sin.view<const void>(1),
                       .out = out.view<void>(patches * 6, 6, 2, 1),
                       .heads = 3,
                       .size = size,
                       .windows = 2,
                       .window_heads = 2,
                       .padded_size = padded_size},
                      0, patches);

  double worst = 0;
  for (int64_t row = 0; row < patches * 12; ++row) {
    const int64_t window = row / (patches * 6), patch = row / 6 % patches, which = row / 2 % 3;
    Row exact = qkv.row(patch * 9 + which * 3 + window + row % 2);
    if (which < 2) exact = rotated(exact, cos_sin.row(patch));
    exact.resize(padded_size);
    worst = std::max(worst, out.error(row, exact));
  }
  return worst;
}

double add_layer_norm_error(const vit::Kernels& kernels, Format format, int64_t width) {
  const int64_t rows = 2;
  Matrix residual(format, rows, width), delta(format, rows, width), before = residual, out = residual;
  Matrix weight(format, 1, width), bias(format, 1, width);
  kernels.add_layer_norm({.residual = residual.view<void>(1),
                          .delta = delta.view<const void>(1),
                          .weight = weight.view<const void>(),
                          .bias = bias.view<const void>(),
                          .out = out.view<void>(1),
                          .width = width,
                          .eps = 0.125},
                         0, rows);

  const auto plus = [](Row a, const Row& b) {
    std::ranges::transform(a, b, a.begin(), std::plus());
    return a;
  };
  double worst = 0;
  for (int64_t row = 0; row < rows; ++row) {
    double mean = 0;
    for (double value : residual.row(row)) mean += value / width;
    const Row normed = normalized(plus(residual.row(row), Row(width, -mean)), weight.row(0), 0, 0.125);
    worst = std::max(
        {worst, residual.error(row, plus(before.row(row), delta.row(row))), out.error(row, plus(normed, bias.row(0)))});
  }
  return worst;
}

double gelu_error(const vit::Kernels& kernels, Format format, int64_t width) {
  Matrix x(format, 1, width);
  Row exact = x.row(0);
  for (double& v : exact) v *= (1 + std::tanh(std::sqrt(2 / M_PI) * (v + 0.044715 * v * v * v))) / 2;
  kernels.gelu({x.view<void>(1), width}, 0, 1);
  return x.error(0, exact);
}

// Random weights, large enough to saturate at both ends.
struct RandomAxis {
  std::vector<int32_t> starts;
  std::vector<int16_t> weights;
  int64_t inputs, taps;

  RandomAxis(std::mt19937& random, int64_t inputs, int64_t size, int64_t taps) : inputs(inputs), taps(taps) {
    for (int64_t i = 0; i < size; ++i) {
      starts.push_back(i * inputs / size);
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int weight = taps == 1 ? 1 << 13 : static_cast<int>(random() % 16000) - 6000;
        weights.push_back(starts[i] + tap < inputs ? weight : 0);
      }
    }
  }

  vit::ResizeAxis view() const { return {starts.data(), weights.data(), std::ssize(starts), taps, 13}; }

  template <class At>
  int resized(int64_t i, At input) const {
    int sum = 1 << 12;
    for (int64_t tap = 0; tap < taps && starts[i] + tap < inputs; ++tap) {
      sum += weights[i * taps + tap] * input(starts[i] + tap);
    }
    return std::clamp(sum >> 13, 0, 255);
  }
};

int64_t wrong_resized_bytes(const vit::Kernels& kernels, int64_t side, int64_t pixel_size, int64_t taps) {
  std::mt19937 random(taps);
  const int64_t out_width = 3 * side, width = taps == 1 ? out_width : 11 * taps + 1, height = 37;
  const RandomAxis across(random, width, out_width, taps), down(random, height, 2 * side, 6);
  std::vector<uint8_t> source(height * width * pixel_size), out(6 * 3 * side * side);
  std::ranges::generate(source, std::ref(random));
  kernels.resize_into_patches({source.data(), height, width, pixel_size, width * pixel_size, 0, across.view(),
                               down.view(), out.data(), 3 * side * side, side * side, side, 1});
  int64_t wrong = 0;
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    const int64_t patch = i / (3 * side * side), channel = i / (side * side) % 3;
    wrong += out[i] != down.resized(patch / 3 * side + i / side % side, [&](int64_t y) {
      return across.resized(patch % 3 * side + i % side,
                            [&](int64_t x) { return source[(y * width + x) * pixel_size + channel]; });
    });
  }
  return wrong;
}

}  // namespace

int main(int argc, char** argv) {
  const vit::InstructionSet& set = vit::instruction_sets().front();
  if (argc != 2 || std::string_view(argv[1]) != set.name) {
    std::printf("FAILED: this CPU's best instruction set is %s, and the argument must name it\n", set.name);
    return 1;
  }
  const std::pair<const char*, decltype(&mrope_error)> checks[] = {{"mrope", mrope_error},
                                                                   {"rotary_pack", rotary_pack_error},
                                                                   {"add_layer_norm", add_layer_norm_error},
                                                                   {"gelu", gelu_error}};
  bool passed = true;
  for (const auto& [op, error] : checks) {
    for (const Format& format : kFormats) {
      double worst = 0;
      for (int64_t size = 1; size <= 80; ++size) worst = std::max(worst, error(*set.kernels, format, size));
      std::printf("%s %s %s: %.2f of the allowed error%s\n", set.name, op, format.name, worst,
                  worst <= 1 ? "" : " FAILED");
      passed &= worst <= 1;
    }
  }
  int64_t wrong = 0;
  for (int64_t side : {5, 14, 16}) {
    for (int64_t taps : {1, 4, 10}) {
      wrong += wrong_resized_bytes(*set.kernels, side, 3, taps) + wrong_resized_bytes(*set.kernels, side, 4, taps);
    }
  }
  std::printf("%s resize_into_patches: %ld wrong bytes%s\n", set.name, wrong, wrong ? " FAILED" : "");
  return !passed || wrong;
}
