// What the Python module asks of the kernels. kernels.cpp is compiled once for each `Kernels`.
#pragma once

#include "common/problem.h"

namespace fastattn::cpu {

// The tile sizes are the same for every instruction set, so that each can read another's scan.
constexpr int kQueryTile = 64;
constexpr int kKeyTile = 96;
// A partly masked tile is scanned again in strips of this many queries.
constexpr int kStrip = 16;

constexpr int kMaxHeadDim = 1024;

// What a mask or a bias does to one tile. Keys count from the start of the tile.
//
// A key is suppressed if its bias is hugely negative but finite, and live if it is neither that
// nor hidden.
struct TileScan {
  uint8_t begin, end;            // Every key outside this range is hidden.
  uint8_t live_begin, live_end;  // Every key outside this range is hidden or suppressed.
  bool is_full;                  // The live range is all true, or all zero, and need not be read.
  float suppressed_max;          // The largest bias of a suppressed key, or -inf.
  struct {
    uint8_t begin, end;
  } strips[kQueryTile / kStrip];  // The live range of each strip.
};

// The number of `TileScan`s of a mask or bias: one for each tile of its own, unexpanded shape.
FASTATTN_INLINE int64_t scanned_tiles(const View& view) {
  if (!view) return 0;
  return view.size[0] * view.size[1] * ceil_div<int64_t>(view.size[2], kQueryTile) *
         ceil_div<int64_t>(view.size[3], kKeyTile);
}

// A view with the shape of the mask, whether that is dense or a block mask.
FASTATTN_INLINE View mask_shape(const Problem& p) {
  if (!p.mask_cells) return p.mask;
  View shape = p.mask_cells;
  shape.size[2] = p.max_q;
  shape.size[3] = p.max_k;
  return shape;
}

FASTATTN_INLINE int64_t scanned_tiles(const Problem& p) {
  return scanned_tiles(mask_shape(p)) + scanned_tiles(p.bias);
}

struct AttentionCall {
  Problem problem;
  View out;
  View stats;                 // (2, B, H, L), or none
  View weights;               // takes a forward pass's probabilities, or none
  TileScan* tiles = nullptr;  // the mask's, then the bias's; none if nobody keeps the scan
  bool scanned = false;       // whether `tiles` is filled already
  int threads = 1;
  bool has_dot_products = false;    // whether the processor's integer ones may be used
  bool rounds_at_any_size = false;  // for tests: integers even where floats are faster
};

// A backward pass's tensors. Any but `d_out` may be none. Those written have a last stride of 1.
struct Gradients {
  View d_out;
  View d_lse;  // (B, H, L, 1)
  View q, k, v;
  // Zeros to add to. Sequence b adds to entry b % size[0]. With a single row, it has every head and
  // takes the sums over the queries. With a single column, it has q's rows and takes each row's
  // sum.
  View bias;
  View relative_bias;
  View delta;         // (B, H, L, 1), takes sum(d_out * out) on the valid rows
  View score_floats;  // (1, 1, copies, N) zeros to add to, in fp64
};

struct KernelDescription {
  double skipped;
  bool decodes;
  Precision precision;  // the lowest that any sequence runs in
};

// One instruction set's entry points. They throw std::bad_alloc when memory runs out, and
// std::out_of_range for a score function's fault.
struct Kernels {
  const char* instruction_set;
  void (*forward)(const AttentionCall&);
  void (*backward)(const AttentionCall&, const Gradients&);
  KernelDescription (*describe)(const AttentionCall&);  // reads `stats` where there is a bias
  bool (*rounds)(const AttentionCall&);  // whether any sequence would run in integers
  double (*multiply_add)(int repeats);   // keeps the FMA units busy, and counts the operations
};

// clang-format off
namespace portable { extern const Kernels kKernels; }
namespace portable_fp64 { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx2_fp64 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512_bf16 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
// clang-format on

}  // namespace fastattn::cpu
