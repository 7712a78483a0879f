// Which tiles are worth computing, and which of those need their mask, bias or positions checked.
#pragma once

#include "cuda/launch/arguments.h"
#include "cuda/scores/scores.cuh"

namespace fastattn::gpu {

// One tile as one warp sees it. Its first column is a multiple of 16, which leaves room for flags.
struct Visit {
  static constexpr int kHiddenFromWarp = 1, kCheckPosition = 2, kCheckMask = 4, kCheckBias = 8;
  static constexpr int kNone = -1;  // as an unsigned number, it follows all tiles
  int column_and_flags;

  FASTATTN_DEVICE bool exists() const { return column_and_flags >= 0; }
  FASTATTN_DEVICE int column() const { return column_and_flags & ~15; }
  FASTATTN_DEVICE bool is_hidden_from_warp() const { return column_and_flags & kHiddenFromWarp; }
  FASTATTN_DEVICE Checks checks() const {
    return {.position = bool(column_and_flags & kCheckPosition),
            .mask = bool(column_and_flags & kCheckMask),
            .bias = bool(column_and_flags & kCheckBias)};
  }
};

// Goes over the tiles along a block's rows of one head: keys for rows of queries, and with
// kKeysInRows the reverse. All warps of the block visit the same tiles.
//
// Each lane classifies one of the next 32 tiles. A step of the main loop then costs one reduction,
// and a fully visible tile runs the same instructions whether or not the call has a mask.
template <bool kKeysInRows>
class TileWalk {
 public:
  FASTATTN_DEVICE TileWalk(const BlockMask& block_mask, const Sequence& s, int b, int h,
                           int first_row, Shape shape)
      : block_mask_(block_mask), s_(s), b_(b), h_(h), first_row_(first_row), shape_(shape) {
    const Range seen = seen_by_any(first_row, first_row + shape.rows);
    unclassified_ = {seen.begin / shape.columns * shape.columns, seen.empty() ? 0 : seen.end};
  }

  // The next tile to visit. A whole warp calls this.
  FASTATTN_DEVICE Visit next() {
    for (;;) {
      const int first = warp_min(lane_visit_.column_and_flags);
      if (lane_visit_.column_and_flags == first) lane_visit_ = {Visit::kNone};
      if (first != Visit::kNone || unclassified_.empty()) return {first};
      lane_visit_ = classify(unclassified_.begin + lane_index() * shape_.columns);
      unclassified_.begin += kWarpSize * shape_.columns;
    }
  }

 private:
  FASTATTN_DEVICE Range seen_by_any(int begin, int end) const {
    return kKeysInRows ? s_.queries_seeing_any(begin, end) : s_.keys_seen_by_any(begin, end);
  }

  FASTATTN_DEVICE Range seen_by_all(int begin, int end) const {
    if (end > (kKeysInRows ? s_.k_length : s_.q_length)) return {0, 0};  // padding sees nothing
    return kKeysInRows ? s_.queries_seeing_all(begin, end) : s_.keys_seen_by_all(begin, end);
  }

  FASTATTN_DEVICE Visit classify(int column) const {
    if (column >= unclassified_.end) return {Visit::kNone};
    const int first_row = opaque(first_row_);  // this runs too seldom to deserve registers
    const int warp_row = first_row + thread_index() / kWarpSize / shape_.parts * shape_.warp_rows();
    const Range any = seen_by_any(warp_row, warp_row + shape_.warp_rows());
    const Range all = seen_by_all(warp_row, warp_row + shape_.warp_rows());
    const int end = column + shape_.columns;
    int flags = 0;
    if (column >= any.end || end <= any.begin) flags |= Visit::kHiddenFromWarp;
    if (column < all.begin || end > all.end) flags |= Visit::kCheckPosition;

    bool shows = false;
    FASTATTN_UNROLL
    for (int down = 0; down < shape_.rows; down += kCellSide) {
      const int row = first_row + down;
      const uint8_t mask = cell_state(block_mask_.mask_cells, row, column);
      const uint8_t bias = cell_state(block_mask_.bias_cells, row, column);
      shows |= mask & bias & kShowsSome;
      if (unsigned(warp_row - row) >= kCellSide) continue;
      if (!(mask & bias & kShowsSome)) flags |= Visit::kHiddenFromWarp;
      if (mask & kChangesSome) flags |= Visit::kCheckMask;
      if (bias & kChangesSome) flags |= Visit::kCheckBias;
    }
    return {shows ? column | flags : Visit::kNone};
  }

  // A block's rows can reach past the last cell, and then get that one's state.
  FASTATTN_DEVICE uint8_t cell_state(const View& cells, unsigned row, unsigned column) const {
    if (!cells) return kShowsSome;
    const unsigned own = lesser<unsigned>(row / kCellSide, cells.size[kKeysInRows ? 3 : 2] - 1);
    const unsigned other = column / kCellSide;
    const int b = opaque(b_), h = opaque(h_);
    return load_global(kKeysInRows ? cells.at<uint8_t>(b, h, other, own)
                                   : cells.at<uint8_t>(b, h, own, other));
  }

  const BlockMask& block_mask_;
  const Sequence& s_;
  int b_, h_, first_row_;
  Shape shape_;
  Range unclassified_;  // columns
  Visit lane_visit_{Visit::kNone};
};

}  // namespace fastattn::gpu
