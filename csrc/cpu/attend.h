// The forward pass for many queries.
//
// Scores are computed transposed, with the queries along the lanes, so softmax needs no sum across
// a vector. Each tile of keys is loaded once for all the query tiles of a block.
#pragma once

#include "cpu/output.h"
#include "cpu/scores.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// One step of online softmax. `shrink` takes the factors for what the rows held before.
FASTATTN_NOINLINE void softmax_step(Real* scores, int keys, int queries, const Running& rows,
                                    Real* shrink) {
  constexpr int kTogether = 4;
  const int whole = keys / kTogether * kTogether;
  for (int lane = 0; lane < queries; lane += kLanes) {
    Real* column = scores + lane;
    const auto at = [=](int key) { return load(column + key * kQueryPitch); };
    const Vec old_max = load(rows.max + lane);
    Vec new_max = old_max;
    for (int j = 0; j < whole; j += kTogether) {
      new_max = max(max(max(at(j), at(j + 1)), max(at(j + 2), at(j + 3))), new_max);
    }
    for (int j = whole; j < keys; ++j) new_max = max(at(j), new_max);

    const Vec top = finite_max(new_max), factor = exp(old_max - top);
    Vec sum = zero();
    for (int j = 0; j < whole; j += kTogether) {
      exponentiate_vectors<kTogether>(column + j * kQueryPitch, kQueryPitch, top, sum);
    }
    for (int j = whole; j < keys; ++j)
      exponentiate_vectors<1>(column + j * kQueryPitch, kQueryPitch, top, sum);
    store(rows.max + lane, new_max);
    store(rows.sum + lane, fma(load(rows.sum + lane), factor, sum));
    store(shrink + lane, factor);
  }
}

class TiledAttention {
 public:
  TiledAttention(const Batch& batch, const Visibility& visibility, const Output& output,
                 const QueryBlock& block, const QueryBlock& next_block)
      : batch_(batch),
        p_(batch.p),
        visibility_(visibility),
        output_(output),
        block_(block),
        next_block_(next_block),
        key_pitch_(pitch_for(p_.head_dim)),
        keys_(scratch(kKeyTile * key_pitch_)),
        values_(scratch(kKeyTile * output.pitch)),
        scores_(scratch(kTileSize)),
        room_(scratch(kTileSize)) {}

  void run() {
    Item items[kMostTilesInBlock];
    Range key_tiles{0, 0};
    for (int t = 0; t < block_.tiles; ++t) {
      Item& item = items[t];
      item.tile = batch_.query_tile(block_.b, block_.kv_head, block_.first_tile + t);
      item.queries = scratch(p_.head_dim * kQueryPitch);
      Real* stats = scratch(2 * kQueryTile);
      item.rows = {stats, stats + kQueryTile, scratch(kQueryTile * output_.pitch)};
      load_words(batch_.queries(p_.q, item.tile), true, item.queries, kQueryPitch);
      key_tiles = hull(key_tiles, visibility_.key_tiles(item.tile));
    }
    key_tiles = block_.own_run(key_tiles);

    // The rows' largest scores are known only afterwards, so a tile whose faint keys turn out to
    // matter starts again.
    attend(items, block_.tiles, key_tiles, false);
    int again = 0;
    for (int t = 0; t < block_.tiles; ++t) {
      if (visibility_.needs_faint_keys(items[t].tile, items[t].rows.max)) {
        items[again++] = items[t];
      } else {
        output_.write(items[t].tile, block_.part, items[t].rows);
      }
    }
    if (again > 0) attend(items, again, key_tiles, true);
    for (int t = 0; t < again; ++t) output_.write(items[t].tile, block_.part, items[t].rows);
  }

 private:
  struct Item {
    QueryTile tile;
    Real* queries;  // transposed
    Running rows;
    bool with_faint;
    bool fresh;  // whether it has met no key yet
  };

  void attend(Item* items, int count, Range key_tiles, bool with_faint) {
    for (int t = 0; t < count; ++t) {
      fill(items[t].rows.max, kQueryTile, -kInfinity);
      fill(items[t].rows.sum, kQueryTile, Real(0));
      items[t].fresh = true;
      items[t].with_faint = with_faint;
    }
    Visit next = visibility_.first_visit(items, count, key_tiles, 1);
    while (!next.keys.empty()) {
      const Visit visit = next;
      next = visibility_.first_visit(items, count, {visit.key_tile + 1, key_tiles.end}, 1);
      batch_.load_keys(p_.k, block_.b, block_.kv_head, visit.keys, true, keys_, key_pitch_);
      batch_.load_keys(p_.v, block_.b, block_.kv_head, visit.keys, false, values_, output_.pitch);
      pair_lines(values_, output_.pitch, length(visit.keys), p_.value_dim);
      ahead_.clear();
      if (next.keys.empty()) {
        look_past_the_keys(items, count);
      } else {
        batch_.look_ahead(ahead_, block_.b, block_.kv_head, next.keys);
      }
      for (int t = 0; t < count; ++t) {
        const Span& span = visit.spans[t];
        if (!span.keys.empty()) step(items[t], span, span.keys.begin - visit.keys.begin);
      }
    }
  }

  void look_past_the_keys(const Item* items, int count) {
    const QueryBlock& next = next_block_;
    for (int t = 0; t < count; ++t) ahead_.add(batch_.queries(output_.view(), items[t].tile));
    for (int t = 0; t < next.tiles; ++t) {
      ahead_.add(
          batch_.queries(p_.q, batch_.query_tile(next.b, next.kv_head, next.first_tile + t)));
    }
    if (next.b != block_.b || next.kv_head != block_.kv_head) {
      batch_.look_ahead(ahead_, next.b, next.kv_head, {0, kKeyTile});
    }
  }

  // The span starts at line `first` of the loaded keys.
  void step(Item& item, const Span& span, int first) {
    const ScoreTile tile{block_.b, item.tile.h, item.tile.rows, span.keys, false, scores_};
    const int keys = tile.lines(), queries = tile.lanes(), lead = first % kPerWord;
    Lookahead soon;
    look_ahead(soon, p_, tile, span);
    multiply(soon.is_pending() ? soon : ahead_, {{keys_ + first * key_pitch_, key_pitch_, 1},
                                                 {item.queries, kQueryPitch},
                                                 {scores_, kQueryPitch},
                                                 keys,
                                                 queries,
                                                 words(p_.head_dim),
                                                 true,
                                                 Real(p_.scale)});
    make_logits(batch_, tile, span, room_);
    Real shrink[kQueryTile];
    softmax_step(scores_, keys, queries, item.rows, shrink);
    if (p_.seed) drop(p_, tile);
    pair_lines(scores_, kQueryPitch, keys, queries, lead);
    multiply(ahead_, {{scores_, 1, kQueryPitch},
                      {values_ + first / kPerWord * output_.pitch, output_.pitch},
                      {item.rows.values, output_.pitch},
                      queries,
                      p_.value_dim,
                      words(lead + keys),
                      item.fresh,
                      1,
                      shrink});
    item.fresh = false;
  }

  const Batch& batch_;
  const Problem& p_;
  const Visibility& visibility_;
  const Output& output_;
  const QueryBlock block_, next_block_;
  const int key_pitch_;
  Real *keys_, *values_, *scores_, *room_;
  Lookahead ahead_;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
