// The forward pass for few queries, where the time goes into reading K and V.
//
// The heads of a group share one pass over them.
#pragma once

#include <new>

#include "cpu/forward/output.h"
#include "cpu/tiles/few_queries.h"
#include "cpu/tiles/scores.h"

namespace fastattn::cpu::FASTATTN_UNIT {

constexpr int kMostDecodeRows = 64;

// One step of online softmax, with the keys on the lanes. It gives the factor for what the row
// held.
FASTATTN_INLINE Real row_softmax_step(Real* scores, int keys, Real& row_max, Real& row_sum) {
  // As a whole vector, since a load must wait for narrower stores to reach the cache.
  Real* last = scores + whole_vectors(keys) - kLanes;
  const Vec count = splat(Real(scores + keys - last));
  store(last, where_less(lane_numbers(), count, load(last), splat(-kInfinity)));
  Vec largest = splat(row_max), sum = zero();
  for (int j = 0; j < keys; j += kLanes) largest = max(load(scores + j), largest);
  const Real new_max = largest_lane(largest);
  const Vec top = finite_max(splat(new_max));
  in_pieces<4>(ceil_div(keys, kLanes), [&](auto size, int first) FASTATTN_INLINE_LAMBDA {
    exponentiate_vectors<decltype(size)::value>(scores + first * kLanes, kLanes, top, sum);
  });
  const Real rescale = row_sum == 0 || new_max == row_max ? 1 : share(row_max, new_max);
  row_sum = row_sum * rescale + sum_of_lanes(sum);
  row_max = new_max;
  return rescale;
}

class Decoder {
 public:
  Decoder(const Batch& batch, const Visibility& visibility, const Output& output,
          const QueryBlock& block, int heads_in_turn)
      : batch_(batch),
        p_(batch.p),
        visibility_(visibility),
        output_(output),
        block_(block),
        length_(batch[block.b].q_length),
        rows_(block.tiles * length_),
        query_pitch_(pitch_for(p_.head_dim)),
        queries_(scratch(rows_ * query_pitch_)),
        scores_(scratch(rows_ * kKeyPitch)),
        weighed_(scratch(rows_ * output.pitch)),
        totals_(scratch(rows_ * output.pitch)),
        room_(scratch(length_ * kKeyPitch)),
        products_(batch, heads_in_turn) {
    for (int t = 0; t < block_.tiles; ++t) {
      tiles_[t] = batch_.query_tile(block_.b, block_.kv_head, block_.first_tile + t);
      load_matrix(batch_.queries(p_.q, tiles_[t]), queries_ + t * length_ * query_pitch_,
                  query_pitch_);
    }
    fill(max_, rows_, -kInfinity);
    fill(sum_, rows_, Real(0));
    fill(totals_, rows_ * output_.pitch, Real(0));
  }

  Range key_tiles() const { return block_.own_run(visibility_.key_tiles(tiles_[0])); }

  void step(int key_tile) {
    Span spans[kMostDecodeRows];
    Range keys{0, 0};
    for (int t = 0; t < block_.tiles; ++t) {
      spans[t] = visibility_.span(tiles_[t], key_tile, true);
      keys = hull(keys, spans[t].keys);
    }
    if (keys.empty()) return;
    products_.score(p_.k, block_.b, block_.kv_head, keys, queries_, rows_, Real(p_.scale), scores_);
    for (int t = 0; t < block_.tiles; ++t) {
      const ScoreTile tile{block_.b, tiles_[t].h, tiles_[t].rows,
                           keys,     true,        scores_ + t * length_ * kKeyPitch};
      // The scan says nothing of the keys that only other heads see.
      if (length(spans[t].keys) < length(keys)) spans[t] = {keys, p_.is_masked(), bool(p_.bias)};
      make_logits(batch_, tile, spans[t], room_);
      for (int row = t * length_; row < (t + 1) * length_; ++row) {
        rescale_[row] =
            row_softmax_step(scores_ + row * kKeyPitch, length(keys), max_[row], sum_[row]);
      }
      if (p_.seed) drop(p_, tile);
    }
    weigh(keys);
  }

  void finish() {
    for (int t = 0; t < block_.tiles; ++t) {
      const int row = t * length_;
      output_.write(tiles_[t], block_, {max_ + row, sum_ + row, totals_ + row * output_.pitch});
    }
  }

 private:
  // Each tile is summed by itself first, which keeps the rounding small over a long cache.
  void weigh(Range keys) {
    const int pitch = output_.pitch;
    if (is_unwritten_) {
      is_unwritten_ = false;
      return products_.weigh(p_.v, block_.b, block_.kv_head, keys, scores_, rows_, totals_);
    }
    fill(weighed_, rows_ * pitch, Real(0));
    products_.weigh(p_.v, block_.b, block_.kv_head, keys, scores_, rows_, weighed_);
    for (int row = 0; row < rows_; ++row) {
      for (int at = row * pitch; at < row * pitch + p_.value_dim; at += kLanes) {
        store(totals_ + at, fma(load(totals_ + at), splat(rescale_[row]), load(weighed_ + at)));
      }
    }
  }

  const Batch& batch_;
  const Problem& p_;
  const Visibility& visibility_;
  const Output& output_;
  const QueryBlock block_;
  const int length_, rows_, query_pitch_;
  Real *queries_, *scores_, *weighed_, *totals_, *room_;
  QueryTile tiles_[kMostDecodeRows];
  Real max_[kMostDecodeRows], sum_[kMostDecodeRows], rescale_[kMostDecodeRows];
  FewQueries products_;
  bool is_unwritten_ = true;  // whether `totals_` still holds zeros
};

// `heads` key heads, from the block's on, take turns at each tile of keys.
inline void decode(const Batch& batch, const Visibility& visibility, const Output& output,
                   QueryBlock block, int heads) {
  Decoder* decoders = scratch<Decoder>(heads);
  for (int h = 0; h < heads; ++h, ++block.kv_head) {
    new (decoders + h) Decoder(batch, visibility, output, block, heads);
  }
  const Range key_tiles = decoders[0].key_tiles();
  for (int key_tile = key_tiles.begin; key_tile < key_tiles.end; ++key_tile) {
    for (int h = 0; h < heads; ++h) decoders[h].step(key_tile);
  }
  for (int h = 0; h < heads; ++h) decoders[h].finish();
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
