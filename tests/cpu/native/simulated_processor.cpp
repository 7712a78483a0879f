// Stands in for processor.cpp and the portable kernels in the build that simulates AVX-512.
#include "cpu/api.h"
#include "cpu/runtime/processor.h"

namespace fastattn::cpu {

Processor detect_processor() { return {true, true, true}; }

const Kernels portable::kKernels{"portable", nullptr, nullptr, nullptr, nullptr};
const Kernels portable_fp64::kKernels = portable::kKernels;

}  // namespace fastattn::cpu
