// Cuts a backward pass into jobs such that every sum has one owner and a fixed order.
//
// A unit is a key head of a sequence, or all those that add to the same bias gradient. With too few
// units for the threads, each is dealt into P parts of its queries and P parts of its keys. In
// round r, query part t meets key part (t + r) % P. No two jobs of a round then share a row or a
// column, and nothing is computed twice.
//
// A side that is too short to deal stays whole. One round is then enough, in which each part sums
// its own copy of that side's gradients.
//
// Dealing costs every sequence P * P visits, so an uneven batch runs in several passes, each with
// sequences of similar length and a schedule of its own.
#pragma once

#include "cpu/tiles/batch.h"

namespace fastattn::cpu::FASTATTN_UNIT {

constexpr int kMostTilesInBackwardBlock = 4;

// The longer side of a sequence, in tiles.
inline int tiles_of(const Batch& batch, int b) {
  const int query_tiles = int(lesser<int64_t>(batch.query_tiles(b), kMaxLength));
  return greater(query_tiles, ceil_div(batch[b].k_extent, kKeyTile));
}

struct Schedule {
  int batch_groups = 0;
  Buffer<int> members;     // the sequences of this pass, group by group
  Buffer<int> group_ends;  // in `members`
  int member_count = 0;
  int head_groups;  // one, or one for each key head
  int parts, query_parts, key_parts;
  int tiles_in_block;
  int longest_keys = 0, longest_tiles = 0;

  // Takes the sequences whose `tiles_of` lies in `sizes`.
  Schedule(const Batch& batch, const Gradients& g, Range sizes)
      : members(batch.p.batch), group_ends(batch.p.batch) {
    const Problem& p = batch.p;
    const bool shares_bias = g.bias && g.bias.size[3] > 1;
    // Each group sums a relative bias's gradient in a table of its own.
    const double most_tables = g.relative_bias ? elements(p.q) / elements(g.relative_bias) : 0;
    const int stride = shares_bias       ? int(g.bias.size[0])
                       : g.relative_bias ? int(clamp(most_tables, 1.0, 4.0 * batch.threads))
                                         : p.batch;
    head_groups = shares_bias && g.bias.size[1] == 1 ? 1 : p.kv_heads;
    double total = 0, heaviest = 1;
    int64_t most_tiles = 1;
    for (int first = 0; first < lesser(stride, p.batch); ++first) {
      const int before = member_count;
      double work = 0;
      for (int b = first; b < p.batch; b += stride) {
        if (!sizes.contains(tiles_of(batch, b))) continue;
        members[member_count++] = b;
        work += batch.work_of(batch[b]);
        most_tiles = greater(most_tiles, batch.query_tiles(b));
        longest_keys = greater(longest_keys, batch[b].k_extent);
        longest_tiles = greater(longest_tiles, tiles_of(batch, b));
      }
      if (member_count > before) group_ends[batch_groups++] = member_count;
      total += work;
      heaviest = greater(heaviest, work);
    }
    choose_parts(batch, g, total / heaviest * head_groups,
                 int(lesser<int64_t>(most_tiles, kMaxLength)), ceil_div(longest_keys, kKeyTile));
    // As many tiles as stay in the second-level cache, if that leaves each part several blocks.
    tiles_in_block = clamp(512 / (p.head_dim + p.value_dim), 2, kMostTilesInBackwardBlock);
    if (query_parts > 1) most_tiles /= 4 * parts;
    tiles_in_block = int(clamp<int64_t>(most_tiles, 1, tiles_in_block));
  }

  Range group(int index) const {
    return {index > 0 ? group_ends[index - 1] : 0, group_ends[index]};
  }
  int64_t jobs() const { return int64_t(batch_groups) * head_groups * parts; }
  int rounds() const { return lesser(query_parts, key_parts); }

  // Zigzag assignment balances causal work.
  int part_of_block(int64_t block) const {
    const int turn = int(block % (2 * query_parts));
    return turn < query_parts ? turn : 2 * query_parts - 1 - turn;
  }

 private:
  static double elements(const View& v) {
    return double(v.size[0]) * double(v.size[1]) * double(v.size[2]) * double(v.size[3]);
  }

  void choose_parts(const Batch& batch, const Gradients& g, double units, int query_tiles,
                    int key_tiles) {
    constexpr double kMostCopiedElements = 1 << 22;
    const Problem& p = batch.p;
    parts = batch.parts_to_balance(units, greater(query_tiles, key_tiles));
    const bool few_queries = query_tiles < key_tiles;
    const double copied = parts * (few_queries ? elements(g.q) : elements(g.k) + elements(g.v));
    // Parts must not meet in the bias's gradient, of which there are no copies.
    const bool would_meet =
        g.bias &&
        (few_queries ? g.bias.size[3] == 1
                     : g.bias.size[2] == 1 || (g.bias.size[1] == 1 && p.group_size() > 1));
    const int shorter = lesser(query_tiles, key_tiles);
    if (shorter < 3 * parts && copied <= kMostCopiedElements && !would_meet) {
      query_parts = few_queries ? 1 : parts;
      key_parts = few_queries ? parts : 1;
    } else {
      query_parts = key_parts = parts = batch.parts_to_balance(units, shorter);
    }
  }
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
