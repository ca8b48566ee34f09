// The kernels for any CPU, on four lanes: NEON on Arm, SSE2 on x86-64.
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "gelu.h"
#include "layer_norm.h"
#include "rotary.h"

namespace vit {
namespace {

struct Portable : Vectors<4> {
  static constexpr uint32_t kInfinity32 = 0x7f800000, kInfinity16 = 0x7c00, kNan16 = 0x7e00;
  static constexpr uint32_t kSmallestNormal16 = 0x400;
  static constexpr int kDroppedBits = 23 - 10;
  static constexpr uint32_t kBiasDifference = (127 - 15) << 23;
  // From 0.5 up, fp32 steps by 2^-24, as fp16's subnormals do: adding 0.5 converts and rounds them.
  static constexpr uint32_t kOneHalf32 = 0x3f000000;

  static Words extend(Shorts x) {
#ifdef __aarch64__
    return (Words)vmovl_u16((uint16x4_t)x);  // gcc 12 would do the generic form lane by lane
#else
    return __builtin_convertvector(x, Words);
#endif
  }

  static Floats widen(Shorts x, BFloat16) { return (Floats)(extend(x) << 16); }

  static Floats widen(Shorts x, Float16) {
    const Words bits = extend(x), magnitude = bits & 0x7fff;
    const Words normal = (magnitude << kDroppedBits) + kBiasDifference;
    const Words subnormal = (Words)((Floats)(magnitude | kOneHalf32) - 0.5f);
    const Words wide = magnitude < kSmallestNormal16 ? subnormal
                       : magnitude < kInfinity16     ? normal
                                                     : normal | kInfinity32;
    return (Floats)(wide | (bits & 0x8000) << 16);
  }

  static Shorts narrow(Floats x, BFloat16) { return __builtin_convertvector(bfloat16_bits(x), Shorts); }

  static Shorts narrow(Floats x, Float16) {
    const Words bits = (Words)x & 0x7fffffff;
    const Floats magnitude = (Floats)bits;
    const Words normal = (bits - kBiasDifference + 0xfff + ((bits >> kDroppedBits) & 1)) >> kDroppedBits;
    const Words subnormal = (Words)(magnitude + 0.5f) - kOneHalf32;
    const Words special = x == x ? Words{} + kInfinity16 : Words{} + kNan16;
    const Words narrowed = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : special;
    return __builtin_convertvector(narrowed | (((Words)x >> 16) & 0x8000), Shorts);
  }

  static float add_lanes(Floats x) { return (x[0] + x[1]) + (x[2] + x[3]); }
};

}  // namespace

const Kernels kPortableKernels = {mrope<Portable>, rotary_pack<Portable>, add_layer_norm<Portable>, gelu<Portable>};

}  // namespace vit
