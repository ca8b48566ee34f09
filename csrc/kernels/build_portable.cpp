// The kernels for any CPU, on four lanes: NEON on Arm, SSE2 on x86-64.
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "gelu.h"
#include "layer_norm.h"
#include "resize.h"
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

#ifdef __aarch64__
struct PortableSums {
  int32x4_t quarters[4];

  explicit PortableSums(int32_t initial) { std::ranges::fill(quarters, vdupq_n_s32(initial)); }

  void add(Bytes a, Bytes b, const int16_t* weights) {
    add((uint8x16_t)a, weights[0]);
    add((uint8x16_t)b, weights[1]);
  }

  void add(uint8x16_t line, int16_t weight) {
    const int16x8_t low = (int16x8_t)vmovl_u8(vget_low_u8(line)), high = (int16x8_t)vmovl_high_u8(line);
    quarters[0] = vmlal_n_s16(quarters[0], vget_low_s16(low), weight);
    quarters[1] = vmlal_high_n_s16(quarters[1], low, weight);
    quarters[2] = vmlal_n_s16(quarters[2], vget_low_s16(high), weight);
    quarters[3] = vmlal_high_n_s16(quarters[3], high, weight);
  }

  Bytes bytes(int shift) const {
    const auto shifted = [&](int i) { return vshlq_s32(quarters[i], vdupq_n_s32(-shift)); };
    const auto half = [&](int i) { return vqmovn_high_s32(vqmovn_s32(shifted(i)), shifted(i + 1)); };
    return (Bytes)vqmovun_high_s16(vqmovun_s16(half(0)), half(2));
  }
};
#else
struct PortableSums {
  int32_t sums[kBlock];

  explicit PortableSums(int32_t initial) { std::ranges::fill(sums, initial); }

  void add(Bytes a, Bytes b, const int16_t* weights) {
    for (int i = 0; i < kBlock; ++i) sums[i] += a[i] * weights[0] + b[i] * weights[1];
  }

  Bytes bytes(int shift) const {
    Bytes result = {};
    for (int i = 0; i < kBlock; ++i) result[i] = std::clamp(sums[i] >> shift, 0, 255);
    return result;
  }
};
#endif

}  // namespace

const Kernels kPortableKernels = {mrope<Portable>, rotary_pack<Portable>, add_layer_norm<Portable>, gelu<Portable>,
                                  resize_into_patches<PortableSums>};

}  // namespace vit
