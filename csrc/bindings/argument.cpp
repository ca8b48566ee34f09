#include "argument.h"

#include <algorithm>
#include <string>

namespace vit {
namespace {

std::string type_name(ScalarType type) {
  switch (type) {
    case ScalarType::Float:
      return "float32";
    case ScalarType::BFloat16:
      return "bfloat16";
    case ScalarType::Half:
      return "float16";
    case ScalarType::Double:
      return "float64";
    case ScalarType::Long:
      return "int64";
    case ScalarType::Int:
      return "int32";
    default:
      return torch::headeronly::toString(type);
  }
}

// The byte offsets sum(count * stride), with each stride's count anywhere in a range around zero.
class Offsets {
 public:
  // Keeps the strides distinct, largest first.
  void add(int64_t stride, int64_t min_count, int64_t max_count) {
    if (stride == 0 || min_count == max_count) return;
    int index = 0;
    while (terms_[index].stride > stride) ++index;
    if (terms_[index].stride != stride) {
      std::copy_backward(terms_.begin() + index, terms_.end() - 1, terms_.end());
      terms_[index] = {stride, 0, 0};
    }
    terms_[index].min_count += min_count;
    terms_[index].max_count += max_count;
    lowest_ += min_count * stride;
    highest_ += max_count * stride;
  }

  bool contains(int64_t offset) const { return search(terms_.data(), offset, lowest_, highest_); }

 private:
  struct Term {
    int64_t stride, min_count, max_count;
  };

  // Tries only the counts that leave a remainder which the smaller strides can reach: one or two, for real layouts.
  static bool search(const Term* term, int64_t offset, int64_t lowest, int64_t highest) {
    if (offset < lowest || offset > highest) return false;
    if (term->stride == 0) return true;
    lowest -= term->min_count * term->stride;
    highest -= term->max_count * term->stride;
    const int64_t last = std::min(term->max_count, (offset - lowest) / term->stride);
    for (int64_t count = std::max(term->min_count, (offset - highest) / term->stride); count <= last; ++count) {
      if (search(term + 1, offset - count * term->stride, lowest, highest)) return true;
    }
    return false;
  }

  // Two tensors' axes, the bytes of an element, and a zero stride that ends the list.
  std::array<Term, 2 * Argument::kMaxRank + 2> terms_ = {};
  int64_t lowest_ = 0, highest_ = 0;
};

}  // namespace

std::ostream& operator<<(std::ostream& stream, List list) {
  stream << '[';
  for (size_t i = 0; i < list.values.size(); ++i) {
    stream << (i ? ", " : "") << list.values[i];
  }
  return stream << ']';
}

Argument::Argument(const char* name, const Tensor& tensor, Access access) : name_(name) {
  require(tensor.defined(), name, " must be a tensor, got None");
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  require(sizes.size() <= kMaxRank, name, " has too many axes: ", List{{sizes.data(), sizes.size()}});
  rank_ = sizes.size();
  std::copy(sizes.begin(), sizes.end(), sizes_.begin());
  std::copy(strides.begin(), strides.end(), strides_.begin());
  type_ = tensor.scalar_type();
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &shim_dtype_));
  element_size_ = aoti_torch_dtype_element_size(shim_dtype_);
  data_ = access == Access::kWrite ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  require(data_ || empty(), name, " has shape ", shape(), " but no memory");
  if (access == Access::kWrite) require_no_self_overlap();
}

bool Argument::empty() const { return std::ranges::count(shape().values, 0) > 0; }

void Argument::require_shape(const char* axes, std::initializer_list<int64_t> sizes) const {
  const auto matches = [](int64_t expected, int64_t actual) { return expected == kAny || expected == actual; };
  if (std::ranges::equal(sizes, shape().values, matches)) return;
  std::string expected;
  for (int64_t size : sizes) expected += (expected.empty() ? "" : ", ") + (size == kAny ? "*" : std::to_string(size));
  fail(name_, " must be ", axes, " = [", expected, "], got ", shape());
}

void Argument::require_type(std::initializer_list<ScalarType> allowed) const {
  if (std::ranges::count(allowed, type_)) return;
  std::string names;
  for (const ScalarType* type = allowed.begin(); type != allowed.end(); ++type) {
    if (std::find(allowed.begin(), type, *type) == type) names += (names.empty() ? "" : " or ") + type_name(*type);
  }
  fail(name_, " must be ", names, ", got ", type_name(type_));
}

Dtype Argument::kernel_dtype() const {
  require_type({ScalarType::Float, ScalarType::BFloat16, ScalarType::Half});
  return type_ == ScalarType::Float ? Dtype::kFloat32 : type_ == ScalarType::Half ? Dtype::kFloat16 : Dtype::kBFloat16;
}

void Argument::require_dense_last_axis() const {
  require(strides_[rank_ - 1] == 1 || sizes_[rank_ - 1] == 1 || empty(), name_,
          " must have a dense last axis, got strides ", strides());
}

void Argument::require_no_self_overlap() const {
  for (int axis = 0; axis < rank_; ++axis) {
    int64_t reach = 0;  // of the axes that nest inside this one
    for (int inner = 0; inner < rank_; ++inner) {
      if (inner != axis && strides_[inner] <= strides_[axis]) reach += (sizes_[inner] - 1) * strides_[inner];
    }
    require(strides_[axis] > reach || sizes_[axis] == 1 || empty(), name_,
            " is written, so it must not overlap itself, got shape ", shape(), " with strides ", strides());
  }
}

void Argument::require_apart_from(const Argument& other) const {
  const auto address = [](const Argument& x) { return reinterpret_cast<intptr_t>(x.data_); };
  const auto end = [&](const Argument& x) {
    int64_t last = 0;
    for (int axis = 0; axis < x.rank_; ++axis) last += (x.sizes_[axis] - 1) * x.strides_[axis];
    return address(x) + (last + 1) * x.element_size_;
  };
  if (end(*this) <= address(other) || end(other) <= address(*this) || empty() || other.empty()) return;

  // They share a byte if an offset into this one, less an offset into the other, is the distance between them.
  Offsets differences;
  differences.add(1, 1 - other.element_size_, element_size_ - 1);
  for (int axis = 0; axis < rank_; ++axis) differences.add(strides_[axis] * element_size_, 0, sizes_[axis] - 1);
  for (int axis = 0; axis < other.rank_; ++axis) {
    differences.add(other.strides_[axis] * other.element_size_, 1 - other.sizes_[axis], 0);
  }
  require(!differences.contains(address(other) - address(*this)), name_,
          " is written, so it must not share memory with ", other.name_);
}

void Argument::split_heads(int64_t head_size) {
  require(sizes_[1] % head_size == 0, name_, "'s width ", sizes_[1], " is not a multiple of head_size ", head_size);
  require_dense_last_axis();
  sizes_ = {sizes_[0], sizes_[1] / head_size, head_size};
  strides_ = {strides_[0], head_size, 1};
  rank_ = 3;
}

Tensor Argument::new_contiguous() const {
  std::array<int64_t, kMaxRank> strides;
  int64_t stride = 1;
  for (int axis = rank_ - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(sizes_[axis], 1);
  }
  // The C call allocates directly; torch::stable::empty would box its arguments and go through the dispatcher.
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(rank_, sizes_.data(), strides.data(), shim_dtype_,
                                                  aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

}  // namespace vit
