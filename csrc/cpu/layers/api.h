// What the Python module asks of the kernels of fused layers. layers.cpp is compiled once for each
// `LayerKernels`. fastattn/layers/description.py documents the members.
#pragma once

#include "common/problem.h"

namespace fastattn::cpu {

// Matrices and vectors are views of shape (1, 1, rows, columns) and (1, 1, 1, columns).

enum class Activation : int { kNone, kRelu, kGelu, kGeluTanh, kSilu, kQuickGelu };

struct Norm {
  bool is_present = false, centres = false;
  View weight, bias;
  double eps = 0, weight_offset = 0;
};

struct Weight {
  View matrix, bias, scales;

  FASTATTN_INLINE int features() const { return int(matrix.size[2]); }
};

struct LinearCall {
  static constexpr int kMostWeights = 4;
  View x, residual, out;  // the rows of `out` are dense
  Weight weights[kMostWeights];
  int weight_count = 0;
  Activation activation = Activation::kNone;
  bool is_gated = false;  // if so, there are two weights of one shape
  View gain;
  Norm norm_before, norm_after;
  bool norms_sum = false;  // whether the residual is added before `norm_after`
  int threads = 1;
  bool has_dot_products = false;  // whether the processor's integer ones may be used
};

// Moves the (B, H, L, D) heads of new tokens to where attention will read them.
struct HeadsCall {
  struct Move {
    View from, to;  // the same view, for a change in place. The rows of `to` are dense
    // If `to` is int8: fp32 for the scale of each of its rows, and (B, H, 1, D) to subtract first.
    View scales, offsets;
    Norm norm;
    bool norms_all_heads = false, rotates = false, is_appended = false;
  };
  Move moves[3];  // of q, k and v
  View cos, sin;  // (B or 1, 1, L, rotated features or half as many)
  int rotated = 0;
  bool is_interleaved = false;
  // Token i of sequence b is appended at row `first_row + i` of block b, unless each token has its
  // place in these lists.
  int64_t first_row = 0;
  const int64_t *blocks = nullptr, *rows = nullptr;
  int threads = 1;
};

// These throw std::bad_alloc when memory runs out.
struct LayerKernels {
  void (*linear)(const LinearCall&);
  void (*move_heads)(const HeadsCall&);
};

// clang-format off
namespace portable { extern const LayerKernels kLayerKernels; }
namespace avx2 { extern const LayerKernels kLayerKernels; }
namespace avx512 { extern const LayerKernels kLayerKernels; }
namespace neon { extern const LayerKernels kLayerKernels; }
// clang-format on

}  // namespace fastattn::cpu
