// Tiles of 16-bit values in shared memory, and how they get there and back.
#pragma once

#include "common/problem.h"
#include "cuda/tiles/fragments.cuh"

namespace fastattn::gpu {

// Rows of kDim values, a multiple of 16. The chunks of a row are swizzled, so that eight rows of
// one column of chunks, which is what ldmatrix reads, cover all the banks. Tiles start on 128
// bytes.
template <int kDim>
struct Tile {
  static constexpr int kChunks = kDim / kChunkElements, kRowBytes = kDim * sizeof(Element);
  // Chunks trade places within groups of this many: 8 at dim 64, 2 at dim 80 and 4 at dim 96.
  static constexpr int kGroup = lesser(kChunks & -kChunks, 8);
  SharedAddress start;

  // Rows in multiples of 8 and columns in multiples of 64 keep the pattern.
  FASTATTN_DEVICE Tile from(int row, int column = 0) const {
    return {start + row * kRowBytes + column * int(sizeof(Element))};
  }

  // Chunk c + across of row + down, where neither sum carries within its low three bits. Constant
  // steps then need no register of their own, and all tiles share the others.
  FASTATTN_DEVICE SharedAddress chunk(unsigned row, unsigned c, int down = 0,
                                      int across = 0) const {
    return element(row, c, 0, down, across);
  }

  // Element `index` of that chunk.
  FASTATTN_DEVICE SharedAddress element(unsigned row, unsigned c, unsigned index, int down,
                                        int across) const {
    const unsigned own = row * kRowBytes + (c ^ swizzle(row)) * 16 + index * int(sizeof(Element));
    const int within_group = swizzle(down) ^ across % kGroup, groups = across - across % kGroup;
    return (own ^ within_group * 16) + start + (down * kRowBytes + groups * 16);
  }

 private:
  static FASTATTN_DEVICE unsigned swizzle(unsigned row) { return row % 8 / (8 / kGroup); }
};

// Two stages of two tiles with kRows rows each, end to end.
template <int kDim, int kRows>
struct Stages {
  Tile<kDim> memory;

  FASTATTN_DEVICE Tile<kDim> first(int stage) const { return memory.from(2 * stage * kRows); }
  FASTATTN_DEVICE Tile<kDim> second(int stage) const { return first(stage).from(kRows); }
  FASTATTN_DEVICE SharedAddress end() const { return first(2).start; }
};

// Rows of a tensor in global memory.
struct Rows {
  Element* first;
  int64_t stride;
  int width;
};

FASTATTN_DEVICE Rows rows_of(const View& tensor, int64_t b, int h, int row) {
  return {tensor.at<Element>(b, h, row), tensor.stride[2], int(tensor.size[3])};
}

// Lets one warp copy kRows rows at a time from one head of a tensor to a tile.
template <int kRows>
class RowReader {
 public:
  FASTATTN_DEVICE RowReader(const View& tensor, int b, int h, int first_row)
      : tensor_(tensor),
        lane_first_(
            opaque(tensor.at<Element>(b, h, first_row + row()) + chunk() * kChunkElements)) {}

  // Starts copying the rows from first_row + `down` on, in sequence or page b + `pages`, to
  // `tile_row`, a multiple of kRows. Those for which is_present(row of the kRows) is false, and
  // columns past the width, become zeros and are not read.
  template <int kDim, class IsPresent>
  FASTATTN_DEVICE void copy(Tile<kDim> tile, int tile_row, unsigned down, IsPresent is_present,
                            int64_t pages = 0) const {
    constexpr int kChunks = Tile<kDim>::kChunks;
    const Element* from = lane_first_ + tensor_.offset(pages, 0, down);
    FASTATTN_UNROLL
    for (int step = 0; step < kRows; step += kRowsAtOnce) {
      FASTATTN_UNROLL
      for (int across = 0; across < kChunks; across += kLanes) {
        if (across + kLanes > kChunks && chunk() + across >= kChunks) continue;
        const bool in_width = (chunk() + across) * kChunkElements < int(tensor_.size[3]);
        copy_async(tile.chunk(tile_row + row(), chunk(), step, across),
                   from + across * kChunkElements, is_present(row() + step) && in_width);
      }
      from += kRowsAtOnce * tensor_.stride[2];
    }
  }

  // The same, where the first `count` rows are present.
  template <int kDim>
  FASTATTN_DEVICE void copy_first(Tile<kDim> tile, int tile_row, unsigned down, int count) const {
    copy(tile, tile_row, down, [&](int row) { return row < count; });
  }

 private:
  // Eight lanes cover a line of the cache. A step along a row is free, and a step down is not.
  static constexpr int kRowsAtOnce = lesser(kRows, 4), kLanes = kWarpSize / kRowsAtOnce;
  static_assert(kRows <= 32 && kRows % kRowsAtOnce == 0);

  static FASTATTN_DEVICE int row() { return lane_index() / kLanes; }
  static FASTATTN_DEVICE int chunk() { return lane_index() % kLanes; }

  const View& tensor_;
  const Element* lane_first_;
};

// One warp writes its values to 16 kM rows of `tile`, from a multiple of 8 on.
template <int kDim, int kM, int kK>
FASTATTN_DEVICE void store_tile(Tile<kDim> tile, unsigned first_row, Operands<kM, kK> values) {
  FASTATTN_UNROLL
  for (int r = 0; r < 2 * kM; ++r) {
    FASTATTN_UNROLL
    for (int n = 0; n < 2 * kK; ++n) {
      store_shared(tile.element(first_row + lane_row(), 0, lane_column(), slot_row(r), n),
                   values.pair(r, n));
    }
  }
}

// One warp writes finish(x, row slot) to the first `count` rows of `target`. The values pass
// through `scratch`, which no other warp may be using, so that every store has 16 bytes.
template <class T, int kDim, int kM, int kN, class Finish>
FASTATTN_DEVICE void store_rows(const Rows& target, int count, Tile<kDim> scratch,
                                const float (&x)[kM][kN][4], Finish finish) {
  constexpr int kLanes = kN <= 8 ? 8 : kN <= 16 ? 16 : 32;  // for each row
  store_tile(scratch, 0, round_to<T>(x, finish));
  sync_warp();
  const int chunk = lane_index() % kLanes;
  if (chunk >= kN || chunk * kChunkElements >= target.width) return;
  count = lesser(count, 16 * kM);
  for (int row = lane_index() / kLanes; row < count; row += kWarpSize / kLanes) {
    store_global(reinterpret_cast<Chunk*>(target.first + row * target.stride) + chunk,
                 load_shared<Chunk>(scratch.chunk(row, chunk)));
  }
}

// A block's main loop: while compute(tile, stage) works on one stage, load(tile, stage) fills the
// other. walk.next() gives the tiles in turn. Copies that were started earlier are complete by the
// first compute, and on return shared memory is free for other uses.
template <class Walk, class Load, class Compute>
FASTATTN_DEVICE void stream_tiles(Walk& walk, Load load, Compute compute) {
  auto tile = walk.next();
  int stage = 0;
  if (tile.exists()) load(tile, stage);
  commit_copies();
  FASTATTN_NO_UNROLL
  while (tile.exists()) {
    const auto next = walk.next();
    wait_for_copies<0>();  // this thread's part of this stage has landed
    sync_block();          // so has everyone's, and nobody still reads the other stage
    if (next.exists()) load(next, stage ^ 1);
    commit_copies();
    compute(tile, stage);
    tile = next;
    stage ^= 1;
  }
  wait_for_copies<0>();
  sync_block();
}

}  // namespace fastattn::gpu
