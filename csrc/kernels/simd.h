// Vectors of fp32 lanes, loaded from and stored to any dtype.
//
// The kernels are templates over a struct V that gives, for one instruction set: the vector types, `read` and `write`
// of raw lanes, `widen` and `narrow` for the 16-bit dtypes, and `add_lanes`. Arithmetic uses vector operators.
#pragma once

#include "target.h"

namespace vit {
namespace {

// Which lanes of a vector hold data: all, or the first `count`.
struct Whole {};
struct Part {
  int count;
};

template <int Lanes>
struct Vectors {
  static constexpr int kLanes = Lanes;
  typedef float Floats __attribute__((vector_size(4 * Lanes)));
  typedef uint32_t Words __attribute__((vector_size(4 * Lanes)));
  typedef uint16_t Shorts __attribute__((vector_size(2 * Lanes)));

  template <class Vector>
  static void read(Vector& lanes, const void* from, Whole) {
    std::memcpy(&lanes, from, sizeof lanes);
  }

  template <class Vector>
  static void write(void* to, Vector lanes, Whole) {
    std::memcpy(to, &lanes, sizeof lanes);
  }

  template <class Vector>
  static void read(Vector& lanes, const void* from, Part part) {
    Vector spilled = {};
    std::memcpy(&spilled, from, part.count * sizeof lanes[0]);
    lanes = spilled;
  }

  template <class Vector>
  static void write(void* to, Vector lanes, Part part) {
    std::memcpy(to, &lanes, part.count * sizeof lanes[0]);
  }

  // Rounds to nearest even. Each result is in the low half of its word.
  static Words bfloat16_bits(Floats x) {
    const Words bits = (Words)x;
    return x == x ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : Words{} + 0x7fc0;
  }
};

// Calls body(column, lanes) for each vector of [begin, end).
template <class V, class Body>
[[gnu::always_inline]] inline void for_vectors(int64_t begin, int64_t end, Body body) {
  int64_t column = begin;
  for (; column + V::kLanes <= end; column += V::kLanes) body(column, Whole{});
  if (column < end) body(column, Part{static_cast<int>(end - column)});
}

// Lanes that hold no data are zero.
template <class V, class T, class Lanes>
typename V::Floats load(const T* from, Lanes lanes) {
  std::conditional_t<std::is_same_v<T, float>, typename V::Floats, typename V::Shorts> raw;
  V::read(raw, from, lanes);
  if constexpr (std::is_same_v<T, float>) {
    return raw;
  } else {
    return V::widen(raw, T{});
  }
}

// Returns x as it was stored, after rounding.
template <class V, class T, class Lanes>
typename V::Floats store(T* to, typename V::Floats x, Lanes lanes) {
  if constexpr (std::is_same_v<T, float>) {
    V::write(to, x, lanes);
    return x;
  } else {
    const auto raw = V::narrow(x, T{});
    V::write(to, raw, lanes);
    return V::widen(raw, T{});
  }
}

// Zeroes the lanes that hold no data.
template <class V, class Lanes>
typename V::Floats keep(typename V::Floats x, Lanes lanes) {
  typename V::Floats kept;
  V::read(kept, &x, lanes);
  return kept;
}

// Adds vectors into two totals in turn, so that an addition need not wait for the one before it.
template <class V>
class Sum {
 public:
  Sum() : older_{}, newer_{} {}  // written out, because an implicit constructor would miss the target

  void add(typename V::Floats x) {
    const auto updated = older_ + x;
    older_ = newer_;
    newer_ = updated;
  }

  float total() const { return V::add_lanes(older_ + newer_); }

 private:
  typename V::Floats older_, newer_;
};

// Calls body with a value of the C++ type that `dtype` names.
template <class Body>
void with_type(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat32:
      return body(float{});
    case Dtype::kBFloat16:
      return body(BFloat16{});
    case Dtype::kFloat16:
      return body(Float16{});
  }
}

// The same for a table or a weight, which is either T or fp32.
template <class T, class Body>
void with_type_or_float(Dtype dtype, Body body) {
  dtype == Dtype::kFloat32 ? body(float{}) : body(T{});
}

}  // namespace
}  // namespace vit
