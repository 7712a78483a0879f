// The two kinds of matrix product that a warp takes on the tensor cores.
#pragma once

#include "cuda/tiles/tiles.cuh"

namespace fastattn::gpu {

template <class T>
FASTATTN_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kTuring) {
    mma_16x8x8(c, a[0], a[1], b0);
    mma_16x8x8(c, a[2], a[3], b1);
  } else {
    mma_16x8x16<T>(c, a, b0, b1);
  }
}

// Adds a times 16 columns of b to column blocks 2 n and 2 n + 1.
template <class T, int kM, int kN>
FASTATTN_DEVICE void mma_column_pair(float (&c)[kM][kN][4], int n, const uint32_t (&a)[kM][4],
                                     const uint32_t (&b)[4]) {
  FASTATTN_UNROLL
  for (int m = 0; m < kM; ++m) {
    mma<T>(c[m][2 * n], a[m], b[0], b[1]);
    mma<T>(c[m][2 * n + 1], a[m], b[2], b[3]);
  }
}

// c += a b^T over the head dim, for 16 kM rows of a and 8 kN rows of b.
template <class T, int kDim, int kM, int kN>
FASTATTN_DEVICE void add_dot_products(float (&c)[kM][kN][4], Tile<kDim> a, Tile<kDim> b) {
  const int lane = lane_index();
  FASTATTN_UNROLL
  for (int k = 0; k < kDim / 16; ++k) {
    uint32_t left[kM][4], right[4];
    FASTATTN_UNROLL
    for (int m = 0; m < kM; ++m)
      load_matrices<false>(left[m], a.chunk(lane % 16, lane / 16, 16 * m, 2 * k));
    FASTATTN_UNROLL
    for (int n = 0; n < kN / 2; ++n) {
      load_matrices<false>(right, b.chunk(lane % 8 + lane / 16 * 8, lane / 8 % 2, 16 * n, 2 * k));
      mma_column_pair<T>(c, n, left, right);
    }
  }
}

// c += weights b, for 8 kK rows and 8 kN columns of b. The weights are rounded to T.
template <class T, int kDim, int kM, int kN, int kK>
FASTATTN_DEVICE void add_weighted_rows(float (&c)[kM][kN][4], const float (&weights)[kM][kK][4],
                                       Tile<kDim> b) {
  const int lane = lane_index();
  FASTATTN_UNROLL
  for (int k = 0; k < kK / 2; ++k) {
    uint32_t left[kM][4], right[4];
    FASTATTN_UNROLL
    for (int m = 0; m < kM; ++m) to_operand<T>(left[m], weights[m], k);
    FASTATTN_UNROLL
    for (int n = 0; n < kN / 2; ++n) {
      load_matrices<true>(right, b.chunk(lane % 16, lane / 16, 16 * k, 2 * n));
      mma_column_pair<T>(c, n, left, right);
    }
  }
}

}  // namespace fastattn::gpu
