// Which tile of which head a block takes.
#pragma once

#include "cuda/launch/dispatch.cuh"

namespace fastattn::gpu {

// A block's tile. A `first_row` past the end of its sequence means that there is nothing to do.
struct Work {
  int b, h, first_row;
};

// Maps blocks to tiles. As a rule every sequence gets the tiles of the longest. In a packed batch
// with very unequal lengths, or no bound on them but the total, nearly all those blocks would be
// idle. There the tiles follow the tokens instead: sequence b has the slots from its start / rows +
// b on.
class TileGrid {
 public:
  static FASTATTN_INLINE TileGrid of_queries(const Problem& p, int rows) {
    return {p.cu_seqlens_q, p.batch, p.heads, p.max_q, int(p.q.size[2]), rows};
  }

  static FASTATTN_INLINE TileGrid of_keys(const Problem& p, int rows) {
    return {p.cu_seqlens_k, p.batch, p.kv_heads, p.max_k, int(p.k.size[2]), rows};
  }

  int blocks() const {
    return follows_tokens() ? block_count({heads_, slots()})
                            : block_count({batch_, heads_, tiles()});
  }

  // This block's tile. Under a causal mask late queries and early keys take longest, and should go
  // first.
  FASTATTN_DEVICE Work work(bool last_first) const {
    const int count = follows_tokens() ? slots() : tiles();
    int rest = block_index();
    const int place = take(rest, count), tile = last_first ? count - 1 - place : place;
    const int h = take(rest, heads_);
    if (!follows_tokens()) return {rest, h, tile * rows_};
    const int b = owner_of(tile);
    return b < 0 ? Work{0, h, kMaxLength} : Work{b, h, int(tile - first_slot(b)) * rows_};
  }

 private:
  FASTATTN_INLINE TileGrid(const int64_t* starts, int batch, int heads, int longest, int total,
                           int rows)
      : starts_(starts),
        batch_(batch),
        heads_(heads),
        longest_(longest),
        total_(total),
        rows_(rows) {}

  FASTATTN_INLINE int tiles() const { return ceil_div(longest_, rows_); }
  FASTATTN_INLINE int slots() const { return total_ / rows_ + batch_; }
  FASTATTN_INLINE bool follows_tokens() const {
    return starts_ && int64_t(batch_) * tiles() > int64_t(2) * slots();
  }

  FASTATTN_DEVICE int64_t first_slot(int b) const { return load_global(starts_ + b) / rows_ + b; }

  FASTATTN_DEVICE bool owns(int b, int slot) const {
    const bool in_range = load_global(starts_ + b) >= 0 && load_global(starts_ + b + 1) <= total_;
    return in_range && first_slot(b) <= slot && slot < first_slot(b + 1);
  }

  FASTATTN_DEVICE int owner_of(int slot) const {
    int b = 0;
    for (int end = batch_; end - b > 1;) {
      const int middle = (b + end) / 2;
      if (first_slot(middle) <= slot) {
        b = middle;
      } else {
        end = middle;
      }
    }
    if (owns(b, slot)) return b;
    // One bad offset can mislead the search, and must not cost sound sequences their tiles.
    FASTATTN_NO_UNROLL
    for (b = batch_ - 1; b >= 0; --b) {
      if (owns(b, slot)) break;
    }
    return b;
  }

  const int64_t* starts_;
  int batch_, heads_, longest_, total_, rows_;
};

}  // namespace fastattn::gpu
