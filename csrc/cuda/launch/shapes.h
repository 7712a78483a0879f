// Which variant runs a problem, and the tiles of each kernel. A block has at most 64 KB of shared
// memory on sm_75 and 99 KB elsewhere, which is what sm_86, sm_89 and sm_120 allow.
#pragma once

#include "common/problem.h"
#include "cuda/hardware/types.h"

namespace fastattn::gpu {

// The rows of one product on a tensor core, and the smallest page.
constexpr int kDecodeTile = 16;

// Whether an option needs the registers that only the general variant's smaller tiles can spare.
// The "plain" variants take positions, sinks, a mask and a bias.
FASTATTN_INLINE bool needs_general_variant(const Problem& p) {
  return p.relative_bias || p.alibi_slopes || p.seed || p.page_table || p.softcap != 0;
}

// The head dim that decode pads to. It is memory-bound and reads no padding, so three suffice.
FASTATTN_INLINE int decode_bucket(int dim) { return dim <= 64 ? 64 : dim <= 128 ? 128 : 256; }

// The head dim that the tiled kernels pad to.
FASTATTN_INLINE int head_dim_bucket(const Problem& p, bool general) {
  const int dim = greater(p.head_dim, p.value_dim);
  if (dim <= 64 || dim > 96) return decode_bucket(dim);
  return dim <= 80 && !general ? 80 : 96;
}

FASTATTN_INLINE int head_dim_bucket(const Problem& p) {
  return head_dim_bucket(p, needs_general_variant(p));
}

// A block keeps `rows` and streams the other side past them, `columns` at a time.
struct Shape {
  int rows, columns, warps;
  int resident = 1;  // how many blocks the compiler must leave registers for
  int parts = 1;     // how many warps share the same rows, each with a part of the head dim
  bool holds_values = false;  // each warp keeps its rows of v in registers

  FASTATTN_INLINE constexpr int threads() const { return warps * kWarpSize; }
  FASTATTN_INLINE constexpr int warp_rows() const { return rows * parts / warps; }
  // With fewer keys, the atomics would cost more than the two products that they save.
  FASTATTN_INLINE constexpr bool can_add_query_gradients() const { return rows >= 32; }
};

FASTATTN_INLINE constexpr int tile_bytes(int rows, int dim) { return rows * dim * sizeof(Element); }

// 32 rows a warp halve the reads of shared memory. On sm_75 copies pass through registers and only
// other warps can hide them, so there it is twice the warps.
FASTATTN_INLINE constexpr Shape wide_shape(bool turing, int columns) {
  return {.rows = 128, .columns = columns, .warps = turing ? 8 : 4};
}

FASTATTN_INLINE constexpr Shape forward_shape(int dim, bool general, bool turing) {
  if (dim == 256) return {.rows = 64, .columns = turing ? 16 : 32, .warps = 4};
  const int columns = dim == 64 ? 64 : 32;
  if (!general) return wide_shape(turing, columns);
  return {.rows = 64, .columns = columns, .warps = 4, .resident = turing || dim == 128 ? 1 : 3};
}

// The shared memory for q, and two stages of k and v.
FASTATTN_INLINE constexpr int forward_bytes(Shape shape, int dim) {
  return tile_bytes(shape.rows + 4 * shape.columns, dim);
}

FASTATTN_INLINE constexpr Shape query_gradient_shape(int dim, bool general, bool turing) {
  if (dim == 256 && turing) return {.rows = 32, .columns = 16, .warps = 2};
  if (dim == 256) return {.rows = 64, .columns = 16, .warps = 4};
  if (dim > 64) return {.rows = 64, .columns = 32, .warps = 4};
  if (general) return {.rows = 64, .columns = 32, .warps = 4, .resident = 3};
  return wide_shape(turing, 32);
}

// The shared memory for two kept tiles, and two stages of two streamed ones.
FASTATTN_INLINE constexpr int query_gradient_bytes(Shape shape, int dim) {
  return tile_bytes(2 * shape.rows + 4 * shape.columns, dim);
}

// The key kernel's tiles. The more keys a block keeps, the fewer atomics the gradient of q takes.
FASTATTN_INLINE constexpr Shape key_gradient_shape(int dim, bool general, bool turing) {
  // Both gradients of 16 keys at dim 256 would fill a thread's registers, so two warps share them.
  if (dim == 256 && turing) return {.rows = 16, .columns = 16, .warps = 2, .parts = 2};
  if (dim == 256) return {.rows = 64, .columns = 16, .warps = 8, .parts = 2};
  if (dim > 64 && turing) return {.rows = 64, .columns = dim == 128 ? 16 : 32, .warps = 4};
  const int columns = dim <= 80 && !general && !turing ? 64 : 32;
  return {.rows = 128, .columns = columns, .warps = 8, .holds_values = true};
}

// As above, two stages of row terms, and a tile of the scores' gradients unless it replaces v.
FASTATTN_INLINE constexpr int key_gradient_bytes(Shape shape, int dim) {
  return query_gradient_bytes(shape, dim) + 2 * shape.columns * sizeof(Chunk) +
         (shape.holds_values ? 0 : tile_bytes(shape.rows, shape.columns));
}

// How many floats tiles/query_sums.cuh needs, or 0 where the key kernel cannot add to them.
inline int64_t query_sums_size(const Problem& p, bool turing) {
  const int dim = head_dim_bucket(p);
  if (!key_gradient_shape(dim, needs_general_variant(p), turing).can_add_query_gradients())
    return 0;
  return ceil_div<int64_t>(p.q.size[0] * p.heads * p.q.size[2], 8) * 8 * dim;
}

FASTATTN_INLINE constexpr int decode_warps(int dim, bool turing) {
  if (dim == 256) return turing ? 1 : 2;
  return dim == 128 && turing ? 3 : 4;
}

// The shared memory for q, and for each warp two stages of k and v.
FASTATTN_INLINE constexpr int decode_bytes(int dim, bool turing) {
  return tile_bytes(kDecodeTile * (1 + 4 * decode_warps(dim, turing)), dim);
}

FASTATTN_INLINE constexpr int decode_resident(int dim) { return dim == 64 ? 4 : 3; }

// How many decode blocks run at once on the whole device.
inline int decode_capacity(const Device& device, int dim) {
  constexpr int kReservedBytes = 1024;  // by the driver, for each block
  const int bytes = decode_bytes(dim, device.architecture < 80) + kReservedBytes;
  return device.multiprocessors * clamp(device.shared_bytes / bytes, 1, decode_resident(dim));
}

}  // namespace fastattn::gpu
