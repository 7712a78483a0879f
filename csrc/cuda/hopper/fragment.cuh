// A warp's 16 rows of accumulators, in the layout that cuda/fragments.cuh describes.
#pragma once

#include <cmath>

#include "common/sequence.h"
#include "cuda/fragments.cuh"

namespace fastattn::gpu::hopper {

// The first of this thread's two rows, among its warpgroup's 64.
__device__ __forceinline__ int own_row() { return warp_index() % 4 * 16 + lane_row(); }

template <int kBlocks>
__device__ __forceinline__ void scale_rows(float (&values)[kBlocks][4], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < kBlocks * 4; ++i) values[i / 4][i % 4] *= factor[i % 4 / 2];
}

// Sets one of the thread's rows to -inf outside `visible`.
template <int kBlocks>
__device__ __forceinline__ void hide_outside(float (&scores)[kBlocks][4], int row, Range visible,
                                             int first_column) {
  const uint32_t shift = first_column + lane_column() - visible.begin;
  const uint32_t count = visible.end - visible.begin;
#pragma unroll
  for (int i = 0; i < kBlocks * 2; ++i) {
    if (shift + i / 2 * 8 + i % 2 >= count) scores[i / 2][row * 2 + i % 2] = -INFINITY;
  }
}

// Rounds accumulators into the left operand of the next product.
template <class T, int kBlocks>
__device__ __forceinline__ void to_operand(uint32_t (&operand)[kBlocks / 2][4],
                                           const float (&values)[kBlocks][4]) {
#pragma unroll
  for (int k = 0; k < kBlocks / 2; ++k) gpu::to_operand<T>(operand[k], values, k);
}

// Among the four threads of a row, thread t's item i becomes thread i's item t.
__device__ __forceinline__ void transpose_in_quad(uint32_t (&items)[4]) {
#pragma unroll
  for (int step = 1; step <= 2; ++step) {
    const bool upper = threadIdx.x & step;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & step) continue;
      const uint32_t got = __shfl_xor_sync(~0u, upper ? items[i] : items[i + step], step);
      items[i] = upper ? got : items[i];
      items[i + step] = upper ? items[i + step] : got;
    }
  }
}

// The rows of one head of one sequence in a result.
template <class T>
struct Destination {
  Element* first;
  int64_t stride;
  int columns, length, extent;
  bool valid;

  // Writes a warpgroup's 64 rows, 16 bytes at a time. Rows past the length get zeros, or NaN in a
  // sequence that is not valid.
  template <int kBlocks>
  __device__ __forceinline__ void store(const float (&values)[kBlocks][4], const float (&factor)[2],
                                        int first_row, int first_column = 0) const {
    const uint32_t filler = valid ? 0 : 0x7FFF7FFF;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row + own_row() + 8 * r;
#pragma unroll
      for (int block = 0; block < kBlocks; block += 4) {
        uint32_t items[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = &values[block + i][2 * r];
          items[i] = row < length ? pack<T>(pair[0] * factor[r], pair[1] * factor[r]) : filler;
        }
        transpose_in_quad(items);
        const int column = first_column + (block + threadIdx.x % 4) * 8;
        if (row < extent && column < columns) {
          *reinterpret_cast<uint4*>(first + row * stride + column) = {items[0], items[1], items[2],
                                                                      items[3]};
        }
      }
    }
  }
};

template <class T>
__device__ __forceinline__ Destination<T> query_rows(const View& view, const Sequence& s, int b,
                                                     int h) {
  return {view.at<Element>(b, h, s.q_start), view.stride[2], int(view.size[3]), s.q_length, s.q_extent,
          s.valid};
}

template <class T>
__device__ __forceinline__ Destination<T> key_rows(const View& view, const Sequence& s, int b,
                                                   int h) {
  return {view.at<Element>(b, h, s.k_start), view.stride[2], int(view.size[3]), s.k_length, s.k_extent,
          s.valid};
}

}  // namespace fastattn::gpu::hopper
