// Which tiles are worth computing, and which of those need their mask, bias or positions checked.
#pragma once

#include "cuda/launch/kernels.h"
#include "cuda/scores/scores.cuh"

namespace fastattn::gpu {

// The bits of a cell.
constexpr uint8_t kShowsSome = 1;    // not all false, or not all -inf
constexpr uint8_t kChangesSome = 2;  // not all true, or not all zero

// The tiles along the rows [first_row, first_row + rows) of one head: keys for rows of queries, and
// with kKeysInRows the reverse. A tile is named by its first column, a multiple of `step`.
template <bool kGeneral, bool kKeysInRows>
struct TileWalk {
  const Cells& cells;
  int b, h, first_row, step, begin, end;

  FASTATTN_DEVICE TileWalk(const Cells& cells, const Sequence& s, int b, int h, int first_row,
                           int rows, int columns)
      : cells(cells), b(b), h(h), first_row(first_row), step(columns) {
    const Range seen = kKeysInRows ? s.queries_seeing_any(first_row, first_row + rows)
                                   : s.keys_seen_by_any(first_row, first_row + rows);
    begin = seen.begin / step * step;
    end = seen.empty() ? begin : seen.end;
  }

  // The first tile from `position` on that shows anything. A whole warp asks.
  FASTATTN_DEVICE int from(int position) const {
    return kGeneral && (cells.mask || cells.bias) ? search(position) : position;
  }

  FASTATTN_DEVICE Reads reads(int position) const {
    if (!kGeneral) return {};
    return {bool(cell(cells.mask, position) & kChangesSome),
            bool(cell(cells.bias, position) & kChangesSome)};
  }

 private:
  // 32 tiles at a time.
  FASTATTN_DEVICE int search(int position) const {
    for (; position < end; position += kWarpSize * step) {
      const int mine = position + lane_index() * step;
      const uint32_t shown =
          ballot(mine < end && cell(cells.mask, mine) & cell(cells.bias, mine) & kShowsSome);
      if (shown) return position + lowest_bit(shown) * step;
    }
    return end;
  }

  FASTATTN_DEVICE uint8_t cell(const View& map, int position) const {
    if (!map) return kShowsSome;
    const unsigned i = kKeysInRows ? position : first_row, j = kKeysInRows ? first_row : position;
    return load_global(map.at<uint8_t>(b, h, i / kCellSide, j / kCellSide));
  }
};

// The columns that one warp's rows see by position.
template <bool kKeysInRows>
struct WarpSight {
  Range some, all;

  FASTATTN_DEVICE WarpSight(const Sequence& s, int first_row, int rows) {
    const int end = first_row + rows;
    some = kKeysInRows ? s.queries_seeing_any(first_row, end) : s.keys_seen_by_any(first_row, end);
    all = kKeysInRows ? s.queries_seeing_all(first_row, end) : s.keys_seen_by_all(first_row, end);
    if (end > (kKeysInRows ? s.k_length : s.q_length)) all = {0, 0};  // padding sees nothing
  }

  FASTATTN_DEVICE bool misses(int position, int columns) const {
    return position >= some.end || position + columns <= some.begin;
  }

  FASTATTN_DEVICE bool covers(int position, int columns) const {
    return all.begin <= position && position + columns <= all.end;
  }
};

}  // namespace fastattn::gpu
