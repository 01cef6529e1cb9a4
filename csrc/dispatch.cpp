#include "dispatch.h"

#include <stdexcept>

namespace msamp {
namespace {

#ifdef MSAMP_HAS_AVX2
bool runs_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c") &&
         __builtin_cpu_supports("fma");
}
#endif

}  // namespace

std::vector<std::string> instruction_sets() {
#ifdef MSAMP_HAS_AVX2
  if (runs_avx2()) return {"avx2", "portable"};
#endif
  return {"portable"};
}

const Kernels& kernels_for(const std::string& name) {
#ifdef MSAMP_HAS_AVX2
  if (name == "avx2" && runs_avx2()) return kAvx2Kernels;
#endif
  if (name == "portable") return kPortableKernels;
  throw std::invalid_argument("this processor has no kernels for instruction set " + name);
}

}  // namespace msamp
