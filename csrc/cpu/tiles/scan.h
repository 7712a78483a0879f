// Reads a mask or bias once, to learn which of its tiles are empty, full or partial.
#pragma once

#include <float.h>

#include "cpu/api.h"
#include "cpu/matrices/copies.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// Keys scanned together: long runs of each row keep the processor's prefetcher ahead.
constexpr int kScanKeys = 48 * kKeyTile;

// Narrows the keys [0, count) to those from the first to the last for which `kept` holds.
template <class F>
FASTATTN_INLINE void trim(int count, uint8_t& begin, uint8_t& end, F kept) {
  int first = 0;
  while (first < count && !kept(first)) ++first;
  while (count > first && !kept(count - 1)) --count;
  begin = uint8_t(first);
  end = uint8_t(count);
}

inline void scan_mask(const Matrix mask, TileScan* tiles) {
  uint8_t any[kScanKeys], all[kScanKeys];
  memset(any, 0, mask.lanes);
  memset(all, 0xFF, mask.lanes);
  const auto fold = [&](int64_t step) FASTATTN_INLINE_LAMBDA {
    in_pieces<8>(mask.lines, [&](auto lines, int line) FASTATTN_INLINE_LAMBDA {
      const auto* flags = reinterpret_cast<const uint8_t*>(mask.at(line));
      for (int j = 0; j < mask.lanes; ++j) {
        uint8_t seen = any[j], least = all[j];
        FASTATTN_UNROLL
        for (int i = 0; i < decltype(lines)::value; ++i) {
          const uint8_t flag = flags[i * mask.line_step + j * step];
          seen |= flag;
          least = lesser(least, flag);
        }
        any[j] = seen;
        all[j] = least;
      }
    });
  };
  mask.lane_step == 1 ? fold(1) : fold(mask.lane_step);

  for (int first = 0; first < mask.lanes; first += kKeyTile) {
    const int count = lesser(kKeyTile, mask.lanes - first);
    uint8_t seen = 0, least = 0xFF;
    for (int j = 0; j < count; ++j) seen |= any[first + j];
    TileScan tile{};
    if (seen) trim(count, tile.begin, tile.end, [&](int j) { return any[first + j] != 0; });
    for (int j = tile.begin; j < tile.end; ++j) least = lesser(least, all[first + j]);
    tile.live_begin = tile.begin;
    tile.live_end = tile.end;
    tile.is_full = least != 0;
    tile.suppressed_max = -INFINITY;
    *tiles++ = tile;
  }
}

// Classifies a tile from each key's largest bias and the sum of its biases' magnitudes, which is
// NaN if any of them is.
inline TileScan summarise_bias(const Real* largest, const Real* size, int count) {
  TileScan tile{};
  const auto above = [&](Real level) {
    return [=](int j) { return largest[j] > level || size[j] != size[j]; };
  };
  trim(count, tile.begin, tile.end, above(-kInfinity));
  trim(count, tile.live_begin, tile.live_end, above(kMaskingBias));
  Real suppressed_max = -kInfinity;
  tile.is_full = true;
  for (int j = tile.begin; j < tile.end; ++j) {
    if (tile.live_begin <= j && j < tile.live_end) {
      tile.is_full &= size[j] == 0;
    } else {
      suppressed_max = greater(suppressed_max, greater(largest[j], Real(-FLT_MAX)));
    }
  }
  tile.suppressed_max = float(suppressed_max);
  return tile;
}

// Folds kRows rows into each key's `largest` and `size`.
template <class T, int kRows>
void fold_bias(const Matrix bias, int line, Real* largest, Real* size) {
  const int dense = bias.lane_step == sizeof(T) ? bias.lanes / kLanes * kLanes : 0;
  const auto fold = [&](int j, auto read) FASTATTN_INLINE_LAMBDA {
    Vec top = load(largest + j), total = load(size + j);
    FASTATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec x = read(bias.at(line + r, j));
      top = max(top, x);
      total = total + abs(x);
    }
    store(largest + j, top);
    store(size + j, total);
  };
  for (int j = 0; j < dense; j += kLanes) {
    fold(j, [](const char* at) { return load(reinterpret_cast<const T*>(at)); });
  }
  for (int j = dense; j < bias.lanes; j += kLanes) {
    fold(j, [&](const char* at) { return gather<T>(at, bias.lane_step, bias.lanes - j); });
  }
}

// Scans a row of tiles of a bias, and says whether its first row was enough. `room` holds 2 *
// kScanKeys numbers.
inline bool scan_bias(const Matrix& bias, TileScan* tiles, Real* room) {
  Real *largest = room, *size = room + kScanKeys;
  fill(largest, whole_vectors(bias.lanes), -kInfinity);
  fill(size, whole_vectors(bias.lanes), Real(0));
  // Says whether more rows could change nothing: every tile must be read in full already.
  const auto scan_rows = [&](int first, int end) {
    with_float_type(bias.dtype, [&](auto t) {
      int line = first;
      for (; line + 4 <= end; line += 4) fold_bias<decltype(t), 4>(bias, line, largest, size);
      for (; line < end; ++line) fold_bias<decltype(t), 1>(bias, line, largest, size);
    });
    bool settled = true;
    for (int key = 0; key < bias.lanes; key += kKeyTile) {
      const int count = lesser(kKeyTile, bias.lanes - key);
      const TileScan tile = summarise_bias(largest + key, size + key, count);
      settled &= !tile.is_full && tile.live_end - tile.live_begin == count;
      tiles[key / kKeyTile] = tile;
    }
    return settled;
  };
  // For a bias that masks nothing, the first row already shows that every tile must be read.
  if (scan_rows(0, 1)) return true;
  if (bias.lines > 1) scan_rows(1, bias.lines);
  return false;
}

// Scans a row of tiles, and then the strips of those that have an edge to find.
inline void scan_tiles(const Matrix& part, TileScan* tiles, Real* room) {
  const auto scan = [room](const Matrix& rows, TileScan* result) {
    if (rows.dtype != DType::kBool) return scan_bias(rows, result, room);
    scan_mask(rows, result);
    return false;
  };
  const bool is_no_mask = scan(part, tiles);
  for (int key = 0; key < part.lanes; key += kKeyTile) {
    TileScan& tile = *tiles++;
    for (auto& strip : tile.strips) strip = {tile.live_begin, tile.live_end};
    if (is_no_mask || tile.is_full || part.lines <= kStrip) continue;
    for (int row = 0; row < part.lines; row += kStrip) {
      TileScan strip;
      scan({part.at(row, key), part.dtype, lesser(kStrip, part.lines - row),
            lesser(kKeyTile, part.lanes - key), part.line_step, part.lane_step},
           &strip);
      // Over one tile of keys, bounding the suppressed ones would cost more than visiting them.
      if (part.lanes > kKeyTile) {
        tile.strips[row / kStrip] = {strip.live_begin, strip.live_end};
        tile.suppressed_max = greater(tile.suppressed_max, strip.suppressed_max);
      } else {
        tile.strips[row / kStrip] = {strip.begin, strip.end};
      }
    }
  }
}

// Scans the tile of a block mask whose keys start at `first`.
inline TileScan scan_block_mask(const Problem& p, int b, int h, Range rows, int first) {
  static_assert(kQueryTile == kMaskCell && kKeyTile == 3 * 32);
  constexpr int kWords = kKeyTile / 32, kStrips = kQueryTile / kStrip;
  const int count = lesser(kKeyTile, p.max_k - first);
  // The keys that any query of each strip sees, that any query sees, and that all do.
  uint32_t any[kStrips + 1][kWords] = {}, all[kWords] = {};
  uint32_t* const seen = any[kStrips];
  for (int word = 0; word * 32 < count; ++word) {
    const int key = first + word * 32;
    const int32_t cell = *p.mask_cells.at<int32_t>(b, h, rows.begin / kMaskCell, key / kMaskCell);
    all[word] = ~0u;
    // One query speaks for its strip, unless the cell is partial.
    for (int i = 0; i < length(rows); i += cell < 0 ? kStrip : 1) {
      const uint32_t bits = p.mask_word(b, h, rows.begin + i, key);
      any[i / kStrip][word] |= bits;
      seen[word] |= bits;
      all[word] &= bits;
    }
  }
  TileScan tile{};
  tile.suppressed_max = -INFINITY;
  const auto range_of = [count](const uint32_t* words, uint8_t& begin, uint8_t& end) {
    if (!(words[0] | words[1] | words[2])) return;
    trim(count, begin, end, [=](int j) { return words[j / 32] >> j % 32 & 1; });
  };
  range_of(seen, tile.begin, tile.end);
  tile.live_begin = tile.begin;
  tile.live_end = tile.end;
  tile.is_full = true;
  for (int j = tile.begin; j < tile.end; ++j) tile.is_full &= all[j / 32] >> j % 32 & 1;
  for (int strip = 0; strip < kStrips; ++strip) {
    range_of(any[strip], tile.strips[strip].begin, tile.strips[strip].end);
  }
  return tile;
}

// The scan of one mask or bias.
class TileMap {
 public:
  TileMap(const View& view, TileScan* tiles)
      : view_(view),
        tiles_(tiles),
        rows_(ceil_div<int64_t>(view.size[2], kQueryTile)),
        columns_(ceil_div<int64_t>(view.size[3], kKeyTile)) {}

  const TileScan& at(int b, int h, int query_tile, int key_tile) const {
    const int64_t head = (view_.size[0] > 1 ? b : 0) * view_.size[1] + (view_.size[1] > 1 ? h : 0);
    return tiles_[(head * rows_ + (rows_ > 1 ? query_tile : 0)) * columns_ +
                  (columns_ > 1 ? key_tile : 0)];
  }

  bool has_suppressed_keys() const {
    const int64_t count = scanned_tiles(view_);
    for (int64_t i = 0; i < count; ++i) {
      if (tiles_[i].suppressed_max > -INFINITY) return true;
    }
    return false;
  }

  void scan(int threads) const {
    if (!view_) return;
    const int64_t heads = view_.size[0] * view_.size[1];
    const bool is_small = heads * view_.size[2] * view_.size[3] < 1 << 16;
    // A single column stands for a whole tile of keys.
    const int keys = view_.size[3] == 1 ? kKeyTile : int(view_.size[3]);
    parallel_for(is_small ? 1 : threads, heads * rows_, [&](int64_t job, int) {
      const int64_t head = job / rows_;
      const int first_row = int(job % rows_) * kQueryTile;
      const Range rows{first_row, lesser(first_row + kQueryTile, int(view_.size[2]))};
      Real* room = scratch(2 * kScanKeys);
      for (int key = 0; key < keys; key += kScanKeys) {
        const Matrix part = part_of(view_, head / view_.size[1], int(head % view_.size[1]), rows,
                                    {key, lesser(key + kScanKeys, keys)});
        scan_tiles(part, tiles_ + job * columns_ + key / kKeyTile, room);
      }
    });
  }

  void scan_cells(const Problem& p, int threads) const {
    const int64_t heads = view_.size[0] * view_.size[1];
    parallel_for(scanned_tiles(view_) < 256 ? 1 : threads, heads * rows_, [&](int64_t job, int) {
      const int b = int(job / rows_ / view_.size[1]), h = int(job / rows_ % view_.size[1]);
      const int first_row = int(job % rows_) * kQueryTile;
      const Range rows{first_row, lesser(first_row + kQueryTile, p.max_q)};
      for (int column = 0; column < columns_; ++column) {
        tiles_[job * columns_ + column] = scan_block_mask(p, b, h, rows, column * kKeyTile);
      }
    });
  }

 private:
  const View view_;
  TileScan* tiles_;
  int64_t rows_, columns_;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
