// The forward pass for many queries.
//
// Scores are computed transposed, with the queries along the lanes, so softmax needs no sum across
// a vector. Each tile of keys is loaded once for all the query tiles of a block.
#pragma once

#include "cpu/forward/output.h"
#include "cpu/tiles/arithmetic.h"
#include "cpu/tiles/scores.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// One step of online softmax. `rescale` takes the factors for what the rows held before.
template <const auto& kSeries>
FASTATTN_NOINLINE void softmax_step(Real* scores, int keys, int queries, const SoftmaxState& rows,
                                    Real* rescale) {
  // exp is a long chain of dependent steps, so as many go together as the registers hold.
  constexpr int kTogether = 2 * kBlockVectors;
  const int whole = keys / 4 * 4;
  for (int lane = 0; lane < queries; lane += kLanes) {
    Real* column = scores + lane;
    const auto at = [=](int key) { return load(column + key * kQueryPitch); };
    const Vec old_max = load(rows.max + lane);
    Vec new_max = old_max;
    for (int j = 0; j < whole; j += 4) {
      new_max = max(max(max(at(j), at(j + 1)), max(at(j + 2), at(j + 3))), new_max);
    }
    for (int j = whole; j < keys; ++j) new_max = max(at(j), new_max);

    const Vec top = finite_max(new_max), factor = exp(old_max - top);
    Vec sum = zero();
    in_pieces<kTogether>(keys, [&](auto size, int first) FASTATTN_INLINE_LAMBDA {
      exponentiate_vectors<decltype(size)::value, kSeries>(column + first * kQueryPitch,
                                                           kQueryPitch, top, sum);
    });
    store(rows.max + lane, new_max);
    store(rows.sum + lane, fma(load(rows.sum + lane), factor, sum));
    store(rescale + lane, factor);
  }
}

template <class Arithmetic>
class TiledAttention {
 public:
  TiledAttention(const Arithmetic& arithmetic, const Visibility& visibility, const Output& output,
                 const QueryBlock& block, const QueryBlock& next_block)
      : arithmetic_(arithmetic),
        batch_(arithmetic.batch),
        p_(batch_.p),
        visibility_(visibility),
        output_(output),
        block_(block),
        next_block_(next_block),
        keys_(arithmetic_, p_.k, kForScores),
        values_(arithmetic_, p_.v, kForWeighing),
        scores_(scratch(kTileSize)),
        room_(scratch(kTileSize)) {}

  void run() {
    Item items[kMostTilesInBlock];
    Range key_tiles{0, 0};
    for (int t = 0; t < block_.tiles; ++t) {
      Item& item = items[t];
      item.tile = batch_.query_tile(block_.b, block_.kv_head, block_.first_tile + t);
      Real* stats = scratch(2 * kQueryTile);
      item.rows = {stats, stats + kQueryTile, scratch(kQueryTile * output_.pitch)};
      key_tiles = hull(key_tiles, visibility_.key_tiles(item.tile));
    }
    key_tiles = block_.own_run(key_tiles);
    if constexpr (Arithmetic::kCentresKeys) {
      arithmetic_.centre_keys(block_.b, block_.kv_head,
                              visibility_.keys_seen_by_all(items, block_.tiles));
    }
    for (int t = 0; t < block_.tiles; ++t) {
      items[t].queries.allocate(arithmetic_, p_.q, kForScores);
      items[t].queries.read(batch_.queries(p_.q, items[t].tile), kForScores);
    }

    // The rows' largest scores are known only afterwards, so a tile whose suppressed keys turn out
    // to matter starts again.
    attend(items, block_.tiles, key_tiles, false);
    int again = 0;
    for (int t = 0; t < block_.tiles; ++t) {
      if (visibility_.needs_suppressed_keys(items[t].tile, items[t].rows.max)) {
        items[again++] = items[t];
      } else {
        output_.write(items[t].tile, block_, items[t].rows);
      }
    }
    if (again > 0) attend(items, again, key_tiles, true);
    for (int t = 0; t < again; ++t) output_.write(items[t].tile, block_, items[t].rows);
  }

 private:
  struct Item {
    QueryTile tile;
    typename Arithmetic::Queries queries;
    SoftmaxState rows;
    bool with_suppressed;
    bool is_unwritten;  // whether it has met no key yet
  };

  void attend(Item* items, int count, Range key_tiles, bool with_suppressed) {
    for (int t = 0; t < count; ++t) {
      fill(items[t].rows.max, kQueryTile, -kInfinity);
      fill(items[t].rows.sum, kQueryTile, Real(0));
      items[t].is_unwritten = true;
      items[t].with_suppressed = with_suppressed;
    }
    Visit next = visibility_.first_visit(items, count, key_tiles, 1);
    while (!next.keys.empty()) {
      const Visit visit = next;
      next = visibility_.first_visit(items, count, {visit.key_tile + 1, key_tiles.end}, 1);
      keys_.read(block_.b, block_.kv_head, visit.keys);
      values_.read(block_.b, block_.kv_head, visit.keys);
      ahead_.clear();
      if (next.keys.empty()) {
        prefetch_next_block(items, count);
      } else {
        batch_.look_ahead(ahead_, block_.b, block_.kv_head, next.keys);
      }
      for (int t = 0; t < count; ++t) {
        if (visit.spans[t].keys.empty()) continue;
        Item& item = items[t];
        const auto take = [&](int lane, Range rows, Span span) {
          step(item, lane, rows, span, span.keys.begin - visit.keys.begin);
        };
        visibility_.in_strips(item.tile, visit.spans[t], item.with_suppressed, take);
        item.is_unwritten = false;
      }
    }
  }

  void prefetch_next_block(const Item* items, int count) {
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

  // Attends to one tile of keys. The rows start at the item's `lane`, and the span at line `first`
  // of the keys that were read.
  void step(const Item& item, int lane, Range rows, const Span& span, int first) {
    const SoftmaxState running{item.rows.max + lane, item.rows.sum + lane,
                               item.rows.values + lane * output_.pitch};
    if (span.keys.empty()) {
      if (item.is_unwritten) fill(running.values, length(rows) * output_.pitch, Real(0));
      return;
    }
    const ScoreTile tile{block_.b, item.tile.h, rows, span.keys, false, scores_};
    const Weights weights{scores_, {first, first + tile.lines()}, {lane, lane + tile.lanes()}};
    Lookahead soon;
    look_ahead(soon, p_, tile, span);
    keys_.score(soon.is_pending() ? soon : ahead_, item.queries, Real(p_.scale), weights, room_);
    make_logits(batch_, tile, span, room_);
    Real rescale[kQueryTile];
    softmax_step<Arithmetic::kExp>(scores_, tile.lines(), tile.lanes(), running, rescale);
    if (p_.seed) drop(p_, tile);
    values_.weigh(ahead_, weights, {{running.values, output_.pitch}, item.is_unwritten, rescale});
  }

  Arithmetic arithmetic_;
  const Batch& batch_;
  const Problem& p_;
  const Visibility& visibility_;
  const Output& output_;
  const QueryBlock block_, next_block_;
  typename Arithmetic::Keys keys_, values_;
  Real *scores_, *room_;
  Lookahead ahead_;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
