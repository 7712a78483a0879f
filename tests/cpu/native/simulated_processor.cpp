// Stands in for processor.cpp and the portable kernels in the build that simulates AVX-512.
#include "cpu/api.h"
#include "cpu/layers/api.h"
#include "cpu/runtime/processor.h"

namespace fastattn::cpu {

Processor detect_processor() {
  Processor found;
  found.avx2 = found.avx512 = found.avx512_bf16 = found.avx512_vnni = true;
  return found;
}

const Kernels portable::kKernels{"portable", nullptr, nullptr, nullptr, nullptr};
const LayerKernels portable::kLayerKernels{};
const Kernels portable_fp64::kKernels = portable::kKernels;

}  // namespace fastattn::cpu
