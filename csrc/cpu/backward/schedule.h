// Cuts a backward pass into jobs such that every sum has one owner and a fixed order.
//
// A unit is a key head of a sequence, or all those that add to the same bias gradient. With too few
// units for the threads, each is dealt into P parts of its queries and P parts of its keys. In
// round r, query part t meets key part (t + r) % P. No two jobs of a round then share a row or a
// column, and nothing is computed twice.
//
// A side that is too short to deal stays whole. One round is then enough, in which each part sums
// its own copy of that side's gradients.
#pragma once

#include "cpu/tiles/batch.h"

namespace fastattn::cpu::FASTATTN_UNIT {

constexpr int kMostTilesInBackwardBlock = 4;

struct Division {
  int batch_groups;  // sequence b belongs to group b % batch_groups
  int head_groups;   // one, or one for each key head
  int parts, query_parts, key_parts;
  int tiles_in_block;
  int longest_keys = 0;

  Division(const Batch& batch, const Gradients& g) {
    const Problem& p = batch.p;
    batch_groups = g.bias            ? int(g.bias.size[0])
                   : g.relative_bias ? lesser(p.batch, 4 * batch.threads)
                                     : p.batch;
    head_groups = g.bias && g.bias.size[1] == 1 ? 1 : p.kv_heads;
    double heaviest = 1;
    int64_t most_tiles = 1;
    for (int group = 0; group < batch_groups; ++group) {
      double work = 0;
      for (int b = group; b < p.batch; b += batch_groups) {
        work += batch.work_of(batch[b]);
        most_tiles = greater(most_tiles, batch.query_tiles(b));
        longest_keys = greater(longest_keys, batch[b].k_extent);
      }
      heaviest = greater(heaviest, work);
    }
    choose_parts(batch, g, batch.work / heaviest * head_groups,
                 int(lesser<int64_t>(most_tiles, kMaxLength)), ceil_div(longest_keys, kKeyTile));
    // As many tiles as stay in the second-level cache, if that leaves each part several blocks.
    tiles_in_block = clamp(512 / (p.head_dim + p.value_dim), 2, kMostTilesInBackwardBlock);
    if (query_parts > 1) most_tiles /= 4 * parts;
    tiles_in_block = int(clamp<int64_t>(most_tiles, 1, tiles_in_block));
  }

  int64_t jobs() const { return int64_t(batch_groups) * head_groups * parts; }
  int rounds() const { return lesser(query_parts, key_parts); }

  // Back and forth, so that the parts are level under a causal mask too.
  int part_of_block(int64_t block) const {
    const int turn = int(block % (2 * query_parts));
    return turn < query_parts ? turn : 2 * query_parts - 1 - turn;
  }

 private:
  void choose_parts(const Batch& batch, const Gradients& g, double units, int query_tiles,
                    int key_tiles) {
    constexpr double kMostCopiedElements = 1 << 22;
    const Problem& p = batch.p;
    const auto elements = [](const View& v) {
      return double(v.size[0]) * double(v.size[1]) * double(v.size[2]) * double(v.size[3]);
    };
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
