// The fp32 sums of the gradient of q, which many blocks add to.
//
// They lie as a warp holds them, so that one atomic instruction covers 128 contiguous bytes: by
// groups of 8 rows, then by chunks of 8 columns, then the even columns before the odd, then by row.
#pragma once

#include "cuda/tiles/fragments.cuh"

namespace fastattn::gpu {

// The four even columns of one chunk of one row, or with `parity` 1 the four odd ones.
FASTATTN_DEVICE FourFloats* query_sums(float* sums, int dim, uint64_t row, int chunk, int parity) {
  return reinterpret_cast<FourFloats*>(sums + row / 8 * 8 * dim) + (2 * chunk + parity) * 8 +
         row % 8;
}

// Lets one warp add to the sums of one head, in the columns from `first_chunk` on.
template <int kDim>
class QuerySums {
 public:
  FASTATTN_DEVICE QuerySums(float* sums, int64_t first_row, int first_chunk)
      : lane_first_(opaque(query_sums(sums, kDim, first_row + lane_row(), first_chunk, 0)->x +
                           lane_column() / 2)) {}

  // Adds the first `count` rows of x to those from first_row + `down` on, a multiple of 8.
  template <int kN>
  FASTATTN_DEVICE void add(unsigned down, int count, const float (&x)[1][kN][4]) const {
    float* corner = lane_first_ + uint64_t(down) * kDim;
    FASTATTN_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (lane_row() + slot_row(r) >= count) continue;
      FASTATTN_UNROLL
      for (int c = 0; c < 2 * kN; ++c)
        atomic_add(corner + slot_row(r) * kDim + c * kWarpSize, slot(x, r, c));
    }
  }

 private:
  float* lane_first_;
};

}  // namespace fastattn::gpu
