// A warp's matrix in registers, as tensor cores lay out their sums.
//
// `float x[kM][kN][4]` is kM x kN blocks of 16 x 8. Of each block, lane l holds rows l / 4 and
// l / 4 + 8, and columns 2 (l % 4) and the next. So a thread has 2 kM row slots and 2 kN column
// slots, and the four lanes of a quad hold whole rows between them.
#pragma once

#include "cuda/hardware/hardware.cuh"

namespace fastattn::gpu {

FASTATTN_DEVICE int lane_index() { return thread_index() & (kWarpSize - 1); }
// The warp's index, as a uniform value. A whole warp calls this, and seldom: it costs a shuffle.
FASTATTN_DEVICE int warp_index() { return from_first_lane(unsigned(thread_index()) / kWarpSize); }

// A slot's row is lane_row() + slot_row(r), and likewise for columns.
FASTATTN_DEVICE int lane_row() { return lane_index() >> 2; }
FASTATTN_DEVICE int lane_column() { return (lane_index() & 3) * 2; }
FASTATTN_DEVICE constexpr int slot_row(int r) { return r * 8; }
FASTATTN_DEVICE constexpr int slot_column(int c) { return c / 2 * 8 + c % 2; }

template <class Fragments>
FASTATTN_DEVICE auto& slot(Fragments& x, int r, int c) {
  return x[r / 2][c / 2][r % 2 * 2 + c % 2];
}

// Calls visit(value, row slot, column slot). It unrolls, so the slots are constants.
template <int kM, int kN, class Visit>
FASTATTN_DEVICE void for_each(float (&x)[kM][kN][4], Visit visit) {
  FASTATTN_UNROLL
  for (int c = 0; c < 2 * kN; ++c) {
    FASTATTN_UNROLL
    for (int r = 0; r < 2 * kM; ++r) visit(slot(x, r, c), r, c);
  }
}

// Sums rounded to 16 bits, two to a register. A block of sums has the layout of half a left
// operand, so x[m][k] is the operand of rows [16 m, 16 m + 16) and columns [16 k, 16 k + 16).
template <int kM, int kK>
struct Operands {
  uint32_t x[kM][kK][4];

  // Of row slot r, in block n of 8 columns.
  FASTATTN_DEVICE uint32_t& pair(int r, int n) { return x[r / 2][n / 2][n % 2 * 2 + r % 2]; }
};

// finish(sum, row slot), rounded to T.
template <class T, int kM, int kN, class Finish>
FASTATTN_DEVICE Operands<kM, kN / 2> round_to(const float (&sums)[kM][kN][4], Finish finish) {
  Operands<kM, kN / 2> rounded;
  FASTATTN_UNROLL
  for (int n = 0; n < kN; ++n) {
    FASTATTN_UNROLL
    for (int r = 0; r < 2 * kM; ++r) {
      rounded.pair(r, n) =
          pack<T>(finish(slot(sums, r, 2 * n), r), finish(slot(sums, r, 2 * n + 1), r));
    }
  }
  return rounded;
}

template <class T, int kM, int kN>
FASTATTN_DEVICE Operands<kM, kN / 2> round_to(const float (&sums)[kM][kN][4]) {
  return round_to<T>(sums, [](float x, int) { return x; });
}

FASTATTN_DEVICE float quad_max(float x) {
  x = fmaxf(x, shuffle_xor(x, 1));
  return fmaxf(x, shuffle_xor(x, 2));
}

FASTATTN_DEVICE float warp_max(float x) {
  FASTATTN_UNROLL
  for (int step = 1; step < kWarpSize; step *= 2) x = fmaxf(x, shuffle_xor(x, step));
  return x;
}

// Sums over each run of kLanes lanes. All of them get the same bits.
template <int kLanes>
FASTATTN_DEVICE float sum_over_lanes(float x) {
  FASTATTN_UNROLL
  for (int step = 1; step < kLanes; step *= 2) x += shuffle_xor(x, step);
  return x;
}

}  // namespace fastattn::gpu
