// All the kernels, for the one instruction set that the compiler's flags name.
#include "cpu/backward/backward.h"
#include "cpu/forward/forward.h"

namespace fastattn::cpu::FASTATTN_UNIT {

static double multiply_add(int repeats) {
  constexpr int kChains = 12;
  // Volatile, so that the compiler can neither work the sums out nor drop them.
  volatile Real half = 0.5;
  const Vec factor = splat(half);
  Vec sums[kChains];
  FASTATTN_UNROLL
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = splat(half);
  for (int i = 0; i < repeats; ++i) {
    FASTATTN_UNROLL
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = fma(sums[chain], factor, factor);
  }
  FASTATTN_UNROLL
  for (int chain = 0; chain < kChains; ++chain) half = sum_of_lanes(sums[chain]);
  return 2.0 * kLanes * kChains * repeats;
}

const Kernels kKernels{kInstructionSet, forward, backward, describe, rounds, multiply_add};

}  // namespace fastattn::cpu::FASTATTN_UNIT
