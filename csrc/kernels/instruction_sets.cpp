#include "kernels.h"

namespace vit {

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> supported = [] {
    std::vector<InstructionSet> sets;
#ifdef __x86_64__
    // Every CPU with AVX2 and FMA also has F16C.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512bf16")) sets.push_back({"avx512_bf16", &kAvx512Bf16Kernels});
    if (avx512) sets.push_back({"avx512", &kAvx512Kernels});
    if (avx2) sets.push_back({"avx2", &kAvx2Kernels});
#endif
    sets.push_back({"portable", &kPortableKernels});
    return sets;
  }();
  return supported;
}

}  // namespace vit
