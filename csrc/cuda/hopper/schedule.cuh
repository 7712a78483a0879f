// Hands tiles to persistent blocks, one block on each multiprocessor.
#pragma once

#include "common/sequence.h"

namespace fastattn::gpu::hopper {

// One tile of one head: queries in the forward pass, keys in the backward.
struct Work {
  Sequence sequence;
  int b, h, first_row;  // b is negative when nothing is left
};

// Heads go in sections small enough to stay in L2. Within one, the longest causal tiles go first.
struct Schedule {
  int heads, all_heads, section_heads, tiles;
  int* counter;  // starts at zero; null when all tiles cost the same, and go round in turn

  __host__ __device__ int size() const { return all_heads * tiles; }

  __device__ __forceinline__ int after(int index) const {
    return gridDim.x + (counter ? atomicAdd(counter, 1) : index);
  }

  // The position of the tile in its head's order, and its b and h.
  __device__ __forceinline__ int locate(int index, int& b, int& h) const {
    const int first_head = index / (section_heads * tiles) * section_heads;
    const int within = index - first_head * tiles;
    const int width = lesser(section_heads, all_heads - first_head);
    const int head = first_head + within % width;
    b = head / heads;
    h = head % heads;
    return within / width;
  }
};

// The tiles that a range of rows touches.
template <int kRows>
__device__ __forceinline__ Range tiles_of(Range rows) {
  return rows.empty() ? Range{0, 0} : Range{rows.begin / kRows, ceil_div(rows.end, kRows)};
}

}  // namespace fastattn::gpu::hopper
