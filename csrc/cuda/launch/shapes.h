// Which variant runs a problem, and the tiles of each kernel. A block has at most 64 KB of shared
// memory on sm_75 and 99 KB elsewhere, which is what sm_86, sm_89 and sm_120 allow.
#pragma once

#include "common/problem.h"
#include "cuda/hardware/types.h"

namespace fastattn::gpu {

// A mask or bias is summarised in squares of this side. A general tile lies within one of them.
constexpr int kCellSide = 64;
// The rows of one product on a tensor core, and the smallest page.
constexpr int kDecodeTile = 16;

inline int head_dim_bucket(int head_dim) {
  return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : 256;
}

inline int head_dim_bucket(const Problem& p) {
  return head_dim_bucket(greater(p.head_dim, p.value_dim));
}

// The plain variant knows only positions and sinks. It applies the scale after the maximum, so
// that must be positive, and far from underflow.
inline bool is_plain(const Problem& p) {
  return !p.mask && !p.bias && !p.relative_bias && !p.alibi_slopes && !p.seed && !p.page_table &&
         p.softcap == 0 && 1e-20 < p.scale && p.scale < 1e20;
}

// A block keeps `rows` and streams the other side past them, `columns` at a time.
struct Shape {
  int rows, columns, warps;
  int resident;   // how many blocks the compiler must leave registers for
  int parts = 1;  // how many warps share the same rows, each with a part of the head dim

  FASTATTN_INLINE constexpr int threads() const { return warps * kWarpSize; }
  FASTATTN_INLINE constexpr int warp_rows() const { return rows * parts / warps; }
};

FASTATTN_INLINE constexpr int tile_bytes(int rows, int dim) { return rows * dim * sizeof(Element); }

// 32 rows a warp halve the reads of shared memory. On sm_75 copies pass through registers and only
// other warps can hide them, so there it is twice the warps.
FASTATTN_INLINE constexpr Shape wide_shape(bool turing, int columns = 32) {
  return {128, columns, turing ? 8 : 4, 1};
}

FASTATTN_INLINE constexpr Shape forward_shape(int dim, bool general, bool turing) {
  if (dim == 256) return {64, turing ? 16 : 32, 4, 1};
  if (dim == 128) return general ? Shape{64, 32, 4, turing ? 1 : 3} : wide_shape(turing);
  return general ? Shape{64, 64, 4, turing ? 1 : 3} : wide_shape(turing, 64);
}

// q, and two stages of k and v.
FASTATTN_INLINE constexpr int forward_bytes(Shape shape, int dim) {
  return tile_bytes(shape.rows + 4 * shape.columns, dim);
}

FASTATTN_INLINE constexpr Shape query_gradient_shape(int dim, bool general, bool turing) {
  if (dim == 256) return turing ? Shape{32, 16, 2, 1} : Shape{64, 16, 4, 1};
  if (dim == 128) return {64, 32, 4, 1};
  return general ? Shape{64, 32, 4, 3} : wide_shape(turing);
}

// Two kept tiles, and two stages of two streamed ones.
FASTATTN_INLINE constexpr int query_gradient_bytes(Shape shape, int dim) {
  return tile_bytes(2 * shape.rows + 4 * shape.columns, dim);
}

// Both gradients of 16 keys at dim 256 would fill a thread's registers, so two warps share them.
FASTATTN_INLINE constexpr Shape key_gradient_shape(int dim, bool general, bool turing) {
  if (dim == 256) return turing ? Shape{16, 16, 2, 1, 2} : Shape{64, 16, 8, 1, 2};
  if (dim == 128) return {64, turing ? 16 : 32, 4, 1};
  return general ? Shape{64, 32, 4, 1} : turing ? wide_shape(turing) : Shape{64, 64, 4, 1};
}

// As above, and two stages of row terms.
FASTATTN_INLINE constexpr int key_gradient_bytes(Shape shape, int dim) {
  return query_gradient_bytes(shape, dim) + 2 * shape.columns * sizeof(Chunk);
}

FASTATTN_INLINE constexpr int decode_warps(int dim, bool turing) {
  if (dim == 256) return turing ? 1 : 2;
  return dim == 128 && turing ? 3 : 4;
}

// q, and for each warp two stages of k and v.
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
