// The kernels for AVX-512.
#ifdef __x86_64__
#include "target.h"

VIT_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma")
#include "gelu.h"
#include "layer_norm.h"
#include "rotary.h"
#include "simd_avx512.h"

namespace vit {

const Kernels kAvx512Kernels = {mrope<Avx512>, rotary_pack<Avx512>, add_layer_norm<Avx512>, gelu<Avx512>,
                                resize_into_patches_avx2};

}  // namespace vit
VIT_END_TARGET
#endif
