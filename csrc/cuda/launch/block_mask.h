// The block mask: what a scan learns of a dense mask and bias, in square cells of scores.
#pragma once

#include <array>

#include "common/problem.h"

namespace fastattn::gpu {

// A warp's scores never straddle two cells.
constexpr int kCellSide = 64;

// The bits of a cell's state.
constexpr uint8_t kShowsSome = 1;    // not all false, not all -inf, and not sure to underflow
constexpr uint8_t kChangesSome = 2;  // not all true, or not all zero

// A cell whose bias is nowhere above this is taken for part of an additive mask.
constexpr float kMaskingBias = -5000;

// A cell of the mask has a bit for each score: bit j % 32 of this word. Queries i and i + 8 are
// neighbours, since one thread holds both.
constexpr int kCellWords = kCellSide * kCellSide / 32;
FASTATTN_INLINE constexpr unsigned mask_word(unsigned i, unsigned j) {
  return j / 32 * kCellSide + i / 16 * 16 + i % 8 * 2 + i / 8 % 2;
}

// Each is indexed by (batch, head, i / kCellSide, j / kCellSide), and may broadcast or be absent.
struct BlockMask {
  View mask_cells, bias_cells;  // a byte of state
  View mask_bits;               // kCellWords words
};

// Lays out the block mask, and what its scan needs on the way, in one buffer.
class ScanBuffers {
 public:
  BlockMask block_mask;
  View scanned_bias_cells;  // before the underflow proof; without one, the same as `bias_cells`
  View bias_peaks;          // a float a cell: its largest entry, exact if not above kMaskingBias
  View key_bounds;  // a float for each kCellSide keys of a head; present if there is a proof
  int64_t bytes = 0;

  // With no `memory`, only `bytes` has a meaning.
  ScanBuffers(const Problem& p, void* memory) : memory_(reinterpret_cast<uintptr_t>(memory)) {
    if (p.mask) {
      block_mask.mask_bits = place<uint32_t>(cells_of(p.mask), kCellWords);
      block_mask.mask_cells = place<uint8_t>(cells_of(p.mask));
    }
    if (!p.bias) return;
    block_mask.bias_cells = scanned_bias_cells = place<uint8_t>(cells_of(p.bias));
    bias_peaks = place<float>(cells_of(p.bias));
    // The proof reads k and v once more, which pays only where several tiles of queries share them.
    if (p.max_q > kCellSide && p.bias.size[3] > kCellSide && !p.page_table) {
      block_mask.bias_cells = place<uint8_t>({p.batch, p.heads, cells(p.max_q), cells(p.max_k)});
      key_bounds = place<float>({p.batch, p.kv_heads, 1, cells(p.max_k)});
    }
  }

 private:
  using Sizes = std::array<int64_t, 4>;

  static int64_t cells(int64_t length) { return ceil_div<int64_t>(length, kCellSide); }

  // An axis that the caller expanded is scanned and stored once.
  static Sizes cells_of(const View& table) {
    const auto size = [&](int axis) { return table.stride[axis] ? table.size[axis] : 1; };
    return {size(0), size(1), cells(size(2)), cells(size(3))};
  }

  template <class T>
  View place(const Sizes& sizes, int64_t per_cell = 1) {
    View view{.data = reinterpret_cast<void*>(memory_ + bytes)};
    int64_t count = per_cell;
    for (int axis = 3; axis >= 0; --axis) {
      view.size[axis] = sizes[axis];
      view.stride[axis] = sizes[axis] == 1 ? 0 : count;
      count *= sizes[axis];
    }
    bytes += ceil_div<int64_t>(count * sizeof(T), 16) * 16;
    return view;
  }

  uintptr_t memory_;
};

}  // namespace fastattn::gpu
