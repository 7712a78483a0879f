// The block mask: what a scan learns of a call's mask and bias, in square cells of scores. The mask
// is a dense one, or the caller's own block mask (`Problem::mask_cells`).
#pragma once

#include <array>
#include <stdexcept>

#include "common/problem.h"

namespace fastattn::gpu {

// A warp's scores never straddle two cells.
constexpr int kCellSide = 64;
static_assert(kCellSide == kMaskCell);

// The bits of a cell's state.
constexpr uint8_t kShowsSome = 1;    // not all false, not all -inf, and not sure to underflow
constexpr uint8_t kChangesSome = 2;  // not all true, or not all zero

// A cell of the mask has a bit for each score: bit j % 32 of this word. Queries i and i + 8 are
// neighbours, since one thread holds both.
constexpr int kCellWords = kCellSide * kCellSide / 32;
FASTATTN_INLINE constexpr unsigned mask_word(unsigned i, unsigned j) {
  return j / 32 * kCellSide + i / 16 * 16 + i % 8 * 2 + i / 8 % 2;
}

struct BlockMask {
  // A byte of state at (batch, head, i / kCellSide, j / kCellSide). Each may broadcast or be
  // absent.
  View mask_cells, bias_cells;
  // Slots of kCellWords words. A dense mask has one for each cell, in the order of `mask_cells`.
  uint32_t* mask_bits = nullptr;
  // The caller's block mask has slots for its partial cells only, which keeps its memory linear,
  // and a last one of zeros for the empty cells. This then gives each cell's slot, in that order.
  uint32_t* mask_slots = nullptr;
};

FASTATTN_INLINE int64_t entries(const View& view) {
  return view.size[0] * view.size[1] * view.size[2] * view.size[3];
}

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
      block_mask.mask_cells = place<uint8_t>(cells_of(p.mask));
      block_mask.mask_bits = reserve<uint32_t>(entries(block_mask.mask_cells) * kCellWords);
    } else if (p.mask_cells) {
      block_mask.mask_cells = place<uint8_t>(stored_sizes(p.mask_cells));
      block_mask.mask_bits = reserve<uint32_t>((p.mask_bits.size[1] + 1) * kCellWords);
      block_mask.mask_slots = reserve<uint32_t>(entries(block_mask.mask_cells));
    }
    if (entries(block_mask.mask_cells) > UINT32_MAX) {
      throw std::length_error("this mask has 2^32 cells of 64 by 64 scores, or more");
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
  static Sizes stored_sizes(const View& table) {
    const auto size = [&](int axis) { return table.stride[axis] ? table.size[axis] : 1; };
    return {size(0), size(1), size(2), size(3)};
  }

  static Sizes cells_of(const View& table) {
    const auto [batch, heads, queries, keys] = stored_sizes(table);
    return {batch, heads, cells(queries), cells(keys)};
  }

  template <class T>
  T* reserve(int64_t count) {
    T* start = reinterpret_cast<T*>(memory_ + bytes);
    bytes += ceil_div<int64_t>(count * sizeof(T), 16) * 16;
    return start;
  }

  template <class T>
  View place(const Sizes& sizes) {
    View view;
    int64_t count = 1;
    for (int axis = 3; axis >= 0; --axis) {
      view.size[axis] = sizes[axis];
      view.stride[axis] = sizes[axis] == 1 ? 0 : count;
      count *= sizes[axis];
    }
    view.data = reserve<T>(count);
    return view;
  }

  uintptr_t memory_;
};

}  // namespace fastattn::gpu
