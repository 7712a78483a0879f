// Tiles of 16-bit values in shared memory, and how they get there and back.
#pragma once

#include "common/problem.h"
#include "cuda/tiles/fragments.cuh"

namespace fastattn::gpu {

// Rows of kDim values. Chunk c of row r lies at c ^ (r % 8), so that eight rows of one column of
// chunks, which is what ldmatrix reads, cover all the banks.
template <int kDim>
struct Tile {
  static constexpr int kRowBytes = kDim * sizeof(Element);
  SharedAddress start;

  // Rows in multiples of 8 and columns in multiples of 64 keep the pattern.
  FASTATTN_DEVICE Tile from(int row, int column = 0) const {
    return {start + row * kRowBytes + column * int(sizeof(Element))};
  }

  FASTATTN_DEVICE SharedAddress chunk(int row, int c) const {
    return start + row * kRowBytes + (c ^ (row & 7)) * int(sizeof(Chunk));
  }

  // chunk(row + down, c + across) where neither sum carries within its low three bits. Constant
  // steps then need no register of their own. Tiles start on 128 bytes.
  FASTATTN_DEVICE SharedAddress chunk(int row, int c, int down, int across) const {
    return (chunk(row, c) ^ (down ^ across) % 8 * 16) + down * kRowBytes + across / 8 * 128;
  }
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

// A bit for each of the first `count` rows of 32.
FASTATTN_DEVICE uint32_t first_rows(int count) {
  return count >= 32 ? ~0u : (1u << greater(count, 0)) - 1;
}

// One warp starts copying kRows rows to `tile_row`, a multiple of kRows. Rows with no bit in
// `present`, and columns past the width, become zeros and are not read.
template <int kRows, int kDim>
FASTATTN_DEVICE void copy_rows(Tile<kDim> tile, int tile_row, const Rows& source,
                               uint32_t present) {
  constexpr int kChunks = kDim / kChunkElements, kRowsAtOnce = kWarpSize / kChunks;
  static_assert(kRows <= 32 && kRows % kRowsAtOnce == 0);
  const int row = lane_index() / kChunks, chunk = lane_index() % kChunks;
  const Element* from = source.first + row * source.stride + chunk * kChunkElements;
  present = chunk * kChunkElements < source.width ? present >> row : 0;
  FASTATTN_UNROLL
  for (int step = 0; step < kRows; step += kRowsAtOnce) {
    copy_async(tile.chunk(tile_row + row, chunk, step, 0), from, present >> step & 1);
    from += kRowsAtOnce * source.stride;
  }
}

// One warp writes finish(x, row slot) to the first `count` rows of `target`. The values pass
// through `scratch`, which no other warp may be using, so that every store has 16 bytes.
template <class T, int kDim, int kM, int kN, class Finish>
FASTATTN_DEVICE void store_rows(const Rows& target, int count, Tile<kDim> scratch,
                                const float (&x)[kM][kN][4], Finish finish) {
  FASTATTN_UNROLL
  for (int r = 0; r < 2 * kM; ++r) {
    FASTATTN_UNROLL
    for (int n = 0; n < kN; ++n) {
      const uint32_t pair = pack<T>(finish(slot(x, r, 2 * n), r), finish(slot(x, r, 2 * n + 1), r));
      const SharedAddress chunk = scratch.from(slot_row(r)).chunk(lane_row(), n);
      store_shared(chunk + lane_column() * int(sizeof(Element)), pair);
    }
  }
  sync_warp();
  const int chunk = lane_index() % kN;
  if (chunk * kChunkElements >= target.width) return;
  count = lesser(count, 16 * kM);
  for (int row = lane_index() / kN; row < count; row += kWarpSize / kN) {
    store_global(reinterpret_cast<Chunk*>(target.first + row * target.stride) + chunk,
                 load_shared<Chunk>(scratch.chunk(row, chunk)));
  }
}

// A block's main loop: while compute(position, stage) works on one stage, load(position, stage)
// fills the other. walk.from(position) is the next tile worth computing. Copies that were started
// earlier are complete by the first compute, and on return shared memory is free for other uses.
template <class Walk, class Load, class Compute>
FASTATTN_DEVICE void stream_tiles(const Walk& walk, Load load, Compute compute) {
  int position = walk.from(walk.begin), stage = 0;
  if (position < walk.end) load(position, stage);
  commit_copies();
  FASTATTN_NO_UNROLL
  while (position < walk.end) {
    const int next = walk.from(position + walk.step);
    wait_for_copies<0>();  // this thread's part of this stage has landed
    sync_block();          // so has everyone's, and nobody still reads the other stage
    if (next < walk.end) load(next, stage ^ 1);
    commit_copies();
    compute(position, stage);
    position = next;
    stage ^= 1;
  }
  wait_for_copies<0>();
  sync_block();
}

}  // namespace fastattn::gpu
