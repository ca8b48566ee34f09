// A tensor argument of an op, and the checks on it.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <array>
#include <initializer_list>
#include <span>
#include <sstream>
#include <stdexcept>

#include "../kernels/kernels.h"

namespace vit {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Integers that print as [1, 2, 3].
struct List {
  std::span<const int64_t> values;
};
std::ostream& operator<<(std::ostream& stream, List list);

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

template <class... Parts>
void require(bool condition, Parts... message) {
  if (!condition) fail(message...);
}

enum class Access { kRead, kWrite };

// Each accessor of a stable tensor is a call into torch, so this reads them all once. The device needs no check: the
// ops are registered for the CPU, and the dispatcher refuses a call with a tensor from anywhere else.
class Argument {
 public:
  static constexpr int kMaxRank = 5;
  static constexpr int64_t kAny = -1;

  // A tensor that is written must not overlap itself.
  Argument(const char* name, const Tensor& tensor, Access access = Access::kRead);

  const char* name() const { return name_; }
  const void* data() const { return data_; }
  ScalarType type() const { return type_; }
  int rank() const { return rank_; }
  int64_t size(int axis) const { return sizes_[axis]; }
  int64_t stride(int axis) const { return strides_[axis]; }
  List shape() const { return {{sizes_.data(), static_cast<size_t>(rank_)}}; }
  bool empty() const;

  // `axes` names the axes for the message, as in "[patches, width]".
  void require_shape(const char* axes, std::initializer_list<int64_t> sizes) const;
  void require_type(std::initializer_list<ScalarType> allowed) const;
  // Exact, so views that interleave in one buffer pass.
  void require_apart_from(const Argument& other) const;

  // Views [tokens, heads * head_size] as [tokens, heads, head_size].
  void split_heads(int64_t head_size);

  // For the kernels, which take floating-point tensors with a dense last axis.
  template <int Rank>
  Input<Rank> input() const {
    return strided<const void, Rank>();
  }
  template <int Rank>
  Output<Rank> output() const {
    return strided<void, Rank>();
  }

  // An uninitialised contiguous tensor of this shape and dtype.
  Tensor new_contiguous() const;

 private:
  List strides() const { return {{strides_.data(), static_cast<size_t>(rank_)}}; }
  Dtype kernel_dtype() const;
  void require_dense_last_axis() const;
  void require_no_self_overlap() const;

  template <class Data, int Rank>
  Strided<Data, Rank> strided() const {
    require_dense_last_axis();
    Strided<Data, Rank> view{data_, kernel_dtype()};
    for (int axis = 0; axis < Rank - 1; ++axis) view.strides[axis] = strides_[axis];
    return view;
  }

  const char* name_;
  void* data_;
  ScalarType type_;
  int32_t shim_dtype_;
  int64_t element_size_;
  int rank_;
  std::array<int64_t, kMaxRank> sizes_ = {}, strides_ = {};
};

}  // namespace vit
