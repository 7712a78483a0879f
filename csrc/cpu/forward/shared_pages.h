// Finds the keys that several decoding sequences reach through the same pages.
#pragma once

#include <stdlib.h>

#include "cpu/tiles/few_queries.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// Tiles of keys that some sequences all see. The queries of them all take one pass over these.
struct SharedRun {
  int first, members;  // its places in `SharedPages::member`
  Range key_tiles;
  int outer;  // the run that ends where this one starts, or -1. It has all of these members
};

// The runs are the branches of a prefix tree of the page table's rows.
class SharedPages {
 public:
  explicit SharedPages(const Batch& batch)
      : p_(batch.p),
        // A key that a (B,1,1,S) mask hides is read as zeros, for that sequence alone.
        size_(p_.page_table && p_.batch > 1 && !(p_.has_key_mask() && p_.mask.size[0] > 1)
                  ? p_.batch
                  : 0),
        rows_(size_),
        runs_(size_),
        last_runs_(size_) {
    int count = 0;
    for (int b = 0; b < size_; ++b) {
      last_runs_[b] = -1;
      const Sequence& s = batch[b];
      if (!has_few_queries(s) || s.q_length != p_.max_q) continue;
      const Range keys{s.keys_seen_by_any(0, s.q_length).begin,
                       s.keys_seen_by_all(0, s.q_length).end};
      if (length(keys) < kLeastTiles * kKeyTile) continue;
      const int64_t page = p_.k.size[2], slot = keys.begin / page;
      const int slots = int(ceil_div<int64_t>(keys.end, page) - slot);
      rows_[count++] = {p_.page_table + b * (p_.max_k / page) + slot, slots, keys, b, 0};
    }
    if (count < 2) return;
    qsort(rows_.data(), count, sizeof(Row), compare);
    for (int i = 1; i < count; ++i) rows_[i].common_tiles = common_tiles(rows_[i - 1], rows_[i]);
    branch({0, count}, -1);
  }

  int count() const { return count_; }
  const SharedRun& operator[](int run) const { return runs_[run]; }
  int member(int place) const { return rows_[place].b; }

  // The innermost run that sequence b is in, or -1.
  int last_run(int b) const { return count_ > 0 ? last_runs_[b] : -1; }

 private:
  // A shorter run would not repay the merging of its results.
  static constexpr int kLeastTiles = 2;

  struct Row {
    const int64_t* pages;  // from the first key that is seen
    int slots;
    Range keys;
    int b;
    int common_tiles;  // the end of those that it has in common with the row before
  };

  static int common_slots(const Row& x, const Row& y) {
    int slot = 0;
    while (slot < lesser(x.slots, y.slots) && x.pages[slot] == y.pages[slot]) ++slot;
    return slot;
  }

  static int compare(const void* first, const void* second) {
    const Row &x = *static_cast<const Row*>(first), &y = *static_cast<const Row*>(second);
    if (x.keys.begin != y.keys.begin) return x.keys.begin - y.keys.begin;
    const int slot = common_slots(x, y);
    if (slot < lesser(x.slots, y.slots)) return x.pages[slot] < y.pages[slot] ? -1 : 1;
    return x.keys.end != y.keys.end ? x.keys.end - y.keys.end : x.b - y.b;
  }

  int common_tiles(const Row& x, const Row& y) const {
    if (x.keys.begin != y.keys.begin) return 0;
    const int64_t page = p_.k.size[2], end = (x.keys.begin / page + common_slots(x, y)) * page;
    return int(lesser<int64_t>(end, lesser(x.keys.end, y.keys.end)) / kKeyTile);
  }

  // Makes a run of what these rows have in common, and goes on with each group that has more.
  void branch(Range rows, int outer) {
    if (length(rows) == 1) {
      last_runs_[rows_[rows.begin].b] = outer;
      return;
    }
    int end = kMaxLength;
    for (int i = rows.begin + 1; i < rows.end; ++i) end = lesser(end, rows_[i].common_tiles);
    const int begin =
        outer >= 0 ? runs_[outer].key_tiles.end : rows_[rows.begin].keys.begin / kKeyTile;
    if (end - begin >= kLeastTiles) {
      runs_[count_] = {rows.begin, length(rows), {begin, end}, outer};
      outer = count_++;
    }
    for (int first = rows.begin, i = first + 1; i <= rows.end; ++i) {
      if (i < rows.end && rows_[i].common_tiles > end) continue;
      branch({first, i}, outer);
      first = i;
    }
  }

  const Problem& p_;
  const int size_;
  int count_ = 0;
  Buffer<Row> rows_;
  Buffer<SharedRun> runs_;
  Buffer<int> last_runs_;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
