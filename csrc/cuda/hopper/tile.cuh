// Tiles in shared memory, as the copy engine writes them and the tensor cores read them.
#pragma once

#include "cuda/hopper/ptx.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace fastattn::gpu::hopper {

constexpr int kPanelWidth = 64;  // elements: the 128 bytes over which the swizzle works
constexpr int kGroupRows = 64;   // of a warpgroup's product

// Panels of 64 columns, one after another. Chunk c of row r stands at chunk c ^ (r % 8).
template <int kRows, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kPanels = kColumns / kPanelWidth;
  uint4 chunks[kPanels][kRows][8];

  // What lies outside the tensor arrives as zeros.
  __device__ __forceinline__ void load(const CUtensorMap& map, int row, int head, int batch,
                                       Barrier& done) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      copy_box(chunks[panel], map, panel * kPanelWidth, row, head, batch, done);
    }
  }

  __device__ __forceinline__ uint4* chunk(int row, int column) {
    return &chunks[column / kPanelWidth][row][(column / 8 ^ row) % 8];
  }

  // Padding may hold NaN, which a weight of zero would not hide.
  __device__ __forceinline__ void clear_from(int first_row, int thread, int threads) {
#pragma unroll 1
    for (int i = first_row * 8 + thread; i < kRows * 8; i += threads) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) chunks[panel][i / 8][i % 8] = uint4{};
    }
    publish_shared_stores();
  }

  // A wgmma descriptor, in units of 16 bytes: the start, the step from one panel to the next, the
  // step over eight rows, and the 128-byte swizzle.
  __device__ __forceinline__ uint64_t descriptor(int row = 0, int panel = 0) const {
    const uint32_t start = (shared_address(chunks[panel][row]) >> 4) & 0x3FFF;
    return uint64_t(64 | 1u << 30) << 32 | (start | kRows * 8 << 16);
  }
  // Moves a descriptor. The start cannot carry into the other fields.
  static __device__ __forceinline__ uint64_t moved(uint64_t descriptor, int rows, int columns) {
    const uint32_t step = (columns / kPanelWidth * kRows + rows) * 8 + columns % kPanelWidth / 8;
    return (descriptor & 0xFFFFFFFF00000000) | (uint32_t(descriptor) + step);
  }
};

// Each of these starts one batch of products.

// d = a[first_row : first_row + 64] b^T
template <class T, int kARows, int kBRows, int kColumns>
__device__ __forceinline__ void start_a_bt(float (&d)[kBRows / 8][4],
                                           const Tile<kARows, kColumns>& a, int first_row,
                                           const Tile<kBRows, kColumns>& b) {
  const uint64_t a_start = a.descriptor(first_row), b_start = b.descriptor();
  begin_products();
#pragma unroll
  for (int k = 0; k < kColumns; k += 16) {
    wgmma<T, false, false>(d, a.moved(a_start, 0, k), b.moved(b_start, 0, k), k > 0);
  }
  commit_products();
}

// d = a b^T, with a in registers
template <class T, int kRows, int kColumns>
__device__ __forceinline__ void start_a_bt(float (&d)[kRows / 8][4],
                                           const uint32_t (&a)[kColumns / 16][4],
                                           const Tile<kRows, kColumns>& b) {
  const uint64_t b_start = b.descriptor();
  begin_products();
#pragma unroll
  for (int k = 0; k < kColumns; k += 16) {
    wgmma<T, false>(d, a[k / 16], b.moved(b_start, 0, k), k > 0);
  }
  commit_products();
}

// d += a b, with a in registers
template <class T, int kRows, int kColumns>
__device__ __forceinline__ void start_add_a_b(float (&d)[kColumns / 8][4],
                                              const uint32_t (&a)[kRows / 16][4],
                                              const Tile<kRows, kColumns>& b) {
  const uint64_t b_start = b.descriptor();
  begin_products();
#pragma unroll
  for (int k = 0; k < kRows; k += 16) wgmma<T, true>(d, a[k / 16], b.moved(b_start, k, 0), true);
  commit_products();
}

// d = (one panel of a)^T (one panel of b)
template <class T, int kRows, int kAColumns, int kBColumns>
__device__ __forceinline__ void start_at_b(float (&d)[kPanelWidth / 8][4],
                                           const Tile<kRows, kAColumns>& a, int a_panel,
                                           const Tile<kRows, kBColumns>& b, int b_panel) {
  const uint64_t a_start = a.descriptor(0, a_panel), b_start = b.descriptor(0, b_panel);
  begin_products();
#pragma unroll
  for (int k = 0; k < kRows; k += 16) {
    wgmma<T, true, true>(d, a.moved(a_start, k, 0), b.moved(b_start, k, 0), k > 0);
  }
  commit_products();
}

}  // namespace fastattn::gpu::hopper
