// What the kernels take, and the builds of them. Nothing in this folder includes torch or checks its arguments.
// Strides count elements, and every last axis is dense.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>
#include <vector>

namespace vit {

enum class Dtype { kFloat32, kBFloat16, kFloat16 };

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

// A tensor of Rank axes; its sizes are in the arguments that hold it. Data is void or const void.
template <class Data, int Rank>
struct Strided {
  Data* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  std::array<int64_t, Rank - 1> strides = {};

  // The start of the last axis at the given leading indices.
  template <class T, class... Index>
  auto* at(Index... index) const {
    static_assert(sizeof...(index) == Rank - 1);
    int64_t offset = 0;
    [[maybe_unused]] int axis = 0;
    ((offset += index * strides[axis++]), ...);
    return static_cast<std::conditional_t<std::is_const_v<Data>, const T, T>*>(data) + offset;
  }
};

template <int Rank>
using Input = Strided<const void, Rank>;
template <int Rank>
using Output = Strided<void, Rank>;

struct MropeOperand {
  Input<3> in;    // [tokens, heads, head_size]
  Output<3> out;  // the same memory, or apart from it
  int64_t heads;
  Input<1> norm_weight;  // no data: no norm
};

struct MropeArgs {
  const std::array<int64_t, 3>* positions;  // time, height and width of each token
  std::array<MropeOperand, 2> operands;     // query and key
  Input<2> table;                           // [positions, rotary_size]: cosines, then sines
  int64_t head_size;
  int64_t rotary_size;
  std::array<int64_t, 3> sections;
  bool interleaved;
  float norm_weight_offset;
  float eps;
};

struct RotaryPackArgs {
  Input<4> qkv;      // [patches, 3, heads, size]
  Input<2> cos_sin;  // fp32 [patches, size]
  Output<5> out;     // [windows, patches, 3, window_heads, padded_size]
  int64_t heads;
  int64_t size;
  int64_t windows;
  int64_t window_heads;
  int64_t padded_size;
};

struct AddLayerNormArgs {
  Output<2> residual;
  Input<2> delta;
  Input<1> weight;
  Input<1> bias;  // no data: RMSNorm, which neither centres nor shifts
  Output<2> out;
  int64_t width;
  float eps;
};

struct GeluArgs {
  Output<2> x;
  int64_t width;
};

struct AttentionArgs {
  Input<3> query;  // bf16 [rows, heads, size], as are key and value
  Input<3> key;
  Input<3> value;
  Output<3> out;  // bf16 [rows, heads, out_size]
  int64_t size;
  int64_t out_size;
  float scale;  // positive
};

// Output `i` is the sum of `taps` inputs from starts[i], times its weights, over 2^shift.
struct ResizeAxis {
  const int32_t* starts;   // ascending
  const int16_t* weights;  // [size, taps]
  int64_t size;
  int64_t taps;  // even; or 1, for an axis that is left as it is
  int shift;
};

struct ResizeArgs {
  const uint8_t* source;  // [height, width, pixel_size]; a fourth byte is ignored
  int64_t height;
  int64_t width;
  int64_t pixel_size;
  int64_t row_stride;
  int64_t first_row;  // of the source, as `down` counts
  ResizeAxis across;
  ResizeAxis down;
  uint8_t* out;  // [patches, 3, side * side]
  int64_t patch_stride;
  int64_t channel_stride;
  int64_t side;
  int64_t merge;
};

class AttentionTasks;

// One build of the kernels. The element-wise ones do rows [begin, end).
struct Kernels {
  void (*mrope)(const MropeArgs&, int64_t begin, int64_t end);
  void (*rotary_pack)(const RotaryPackArgs&, int64_t begin, int64_t end);
  void (*add_layer_norm)(const AddLayerNormArgs&, int64_t begin, int64_t end);
  void (*gelu)(const GeluArgs&, int64_t begin, int64_t end);
  void (*resize_into_patches)(ResizeArgs);
  // Takes tasks until none is left. Null where the instruction set has no bf16 dot product.
  void (*attention)(const AttentionArgs&, AttentionTasks&) = nullptr;
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels, kAvx512Bf16Kernels;

// The AVX-512 builds use it too.
void resize_into_patches_avx2(ResizeArgs);

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// The builds that this CPU can run, best first.
const std::vector<InstructionSet>& instruction_sets();

}  // namespace vit
