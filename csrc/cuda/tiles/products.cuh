// The three kinds of matrix product that a warp takes on the tensor cores.
#pragma once

#include "cuda/tiles/shared_tiles.cuh"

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

// Adds operand k of a times 16 columns of b to column blocks 2 n and 2 n + 1.
template <class T, int kM, int kN, int kK>
FASTATTN_DEVICE void mma_column_pair(float (&c)[kM][kN][4], int n, const Operands<kM, kK>& a, int k,
                                     const uint32_t (&b)[4]) {
  FASTATTN_UNROLL
  for (int m = 0; m < kM; ++m) {
    mma<T>(c[m][2 * n], a.x[m][k], b[0], b[1]);
    mma<T>(c[m][2 * n + 1], a.x[m][k], b[2], b[3]);
  }
}

// Rows [16 m, 16 m + 16) and columns [16 k, 16 k + 16) of a tile, as a left operand.
template <int kDim>
FASTATTN_DEVICE void load_operand(uint32_t (&a)[4], Tile<kDim> tile, int m, int k) {
  load_matrices<false>(a, tile.chunk(lane_index() % 16, lane_index() / 16, 16 * m, 2 * k));
}

// The first 16 rows of a tile, which a warp keeps in registers in place of shared memory.
template <int kDim>
struct HeldRows {
  uint32_t operands[kDim / 16][4];

  FASTATTN_DEVICE explicit HeldRows(Tile<kDim> tile) {
    FASTATTN_UNROLL
    for (int k = 0; k < kDim / 16; ++k) load_operand(operands[k], tile, 0, k);
  }
};

template <int kDim>
FASTATTN_DEVICE void load_operand(uint32_t (&a)[4], const HeldRows<kDim>& rows, int, int k) {
  FASTATTN_UNROLL
  for (int part = 0; part < 4; ++part) a[part] = rows.operands[k][part];
}

// c += a b^T over the head dim, for 16 kM rows of a and 8 kN rows of b. a is a Tile or HeldRows.
template <class T, int kDim, int kM, int kN, class Left>
FASTATTN_DEVICE void add_dot_products(float (&c)[kM][kN][4], const Left& a, Tile<kDim> b) {
  const int lane = lane_index();
  FASTATTN_UNROLL
  for (int k = 0; k < kDim / 16; ++k) {
    Operands<kM, 1> left;
    uint32_t right[4];
    FASTATTN_UNROLL
    for (int m = 0; m < kM; ++m) load_operand(left.x[m][0], a, m, k);
    FASTATTN_UNROLL
    for (int n = 0; n < kN / 2; ++n) {
      load_matrices<false>(right, b.chunk(lane % 8 + lane / 16 * 8, lane / 8 % 2, 16 * n, 2 * k));
      mma_column_pair<T>(c, n, left, 0, right);
    }
  }
}

// c += weights b, for 16 kK rows and 8 kN columns of b.
template <class T, int kDim, int kM, int kN, int kK>
FASTATTN_DEVICE void add_weighted_rows(float (&c)[kM][kN][4], const Operands<kM, kK>& weights,
                                       Tile<kDim> b) {
  const int lane = lane_index();
  FASTATTN_UNROLL
  for (int k = 0; k < kK; ++k) {
    uint32_t right[4];
    FASTATTN_UNROLL
    for (int n = 0; n < kN / 2; ++n) {
      load_matrices<true>(right, b.chunk(lane % 16, lane / 16, 16 * k, 2 * n));
      mma_column_pair<T>(c, n, weights, k, right);
    }
  }
}

// c += a^T b over kRows rows of both, for 16 columns of a and 8 kN columns of b. Each starts at the
// chunk that is given with it, and b's is a multiple of kN.
template <class T, int kRows, int kWidth, int kDim, int kN>
FASTATTN_DEVICE void add_transposed_product(float (&c)[1][kN][4], Tile<kWidth> a, int a_chunk,
                                            Tile<kDim> b, int b_chunk) {
  static_assert(kRows % 32 == 0);
  const int lane = lane_index();
  FASTATTN_UNROLL
  for (int row = 0; row < kRows; row += 32) {
    uint32_t left[2][4], right[4];
    FASTATTN_UNROLL
    for (int k = 0; k < 2; ++k) {
      load_matrices<true>(
          left[k], a.chunk(lane % 8 + lane / 16 * 8, a_chunk + lane / 8 % 2, row + 16 * k, 0));
    }
    FASTATTN_UNROLL
    for (int n = 0; n < kN; ++n) {
      constexpr bool kAligned = (kN & (kN - 1)) == 0;  // then b_chunk + n never carries
      load_matrices<true>(
          right, kAligned ? b.chunk(lane, b_chunk, row, n) : b.chunk(lane, b_chunk + n, row));
      mma<T>(c[0][n], left[0], right[0], right[1]);
      mma<T>(c[0][n], left[1], right[2], right[3]);
    }
  }
}

}  // namespace fastattn::gpu
