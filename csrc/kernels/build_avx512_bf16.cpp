// The kernels for AVX-512 with its bf16 extension, which rounds in one instruction and makes attention worth having.
#ifdef __x86_64__
#include "target.h"

VIT_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,fma")
#include "attention.h"
#include "gelu.h"
#include "layer_norm.h"
#include "rotary.h"
#include "simd_avx512.h"

namespace vit {
namespace {

struct Avx512Bf16 : Avx512 {
  using Avx512::narrow;
  static Shorts narrow(Floats x, BFloat16) { return (Shorts)_mm512_cvtneps_pbh(x); }
};

}  // namespace

const Kernels kAvx512Bf16Kernels = {mrope<Avx512Bf16>, rotary_pack<Avx512Bf16>,  add_layer_norm<Avx512Bf16>,
                                    gelu<Avx512Bf16>,  resize_into_patches_avx2, attention};

}  // namespace vit
VIT_END_TARGET
#endif
