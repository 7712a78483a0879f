// The backward pass for a block of query tiles: five products a tile, laid out as in attend.h.
#pragma once

#include "cpu/bias_gradients.h"
#include "cpu/division.h"
#include "cpu/few_queries.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// Where the gradients of one key head are summed. Null for one that is not wanted.
struct KeySums {
  Lines<Real> k, v;
  double* relative;  // a table for each query head of the whole problem
};

class TiledGradients {
 public:
  TiledGradients(const Call& call, const Gradients& gradients, const Batch& batch,
                 const Visibility& visibility, int most_tiles)
      : call_(call),
        g_(gradients),
        batch_(batch),
        p_(batch.p),
        visibility_(visibility),
        key_pitch_(pitch_for(p_.head_dim)),
        value_pitch_(pitch_for(p_.value_dim)),
        keys_(scratch(kKeyTile * key_pitch_)),
        key_room_(scratch(kKeyTile * key_pitch_)),
        values_(scratch(kKeyTile * value_pitch_)),
        weights_(scratch(kTileSize)),
        d_scores_(scratch(kTileSize)),
        cap_slopes_(p_.softcap != 0 ? scratch(kTileSize) : nullptr),
        room_(scratch(kTileSize)),
        few_queries_(batch) {
    for (int t = 0; t < most_tiles; ++t) {
      Item& item = items_[t];
      item.q_for_scores = scratch(greater(p_.head_dim * kQueryPitch, kFewQueries * key_pitch_));
      item.d_out_columns = scratch(p_.value_dim * kQueryPitch);
      item.q_rows = scratch(kQueryTile * key_pitch_);
      item.d_out_rows = scratch(kQueryTile * value_pitch_);
      item.d_q = scratch(kQueryTile * key_pitch_);
    }
  }

  // The gradient of q goes to `d_q`, or with `resume` is added to what that holds.
  void run(const QueryBlock& block, const QueryBlock& next_block, const KeySums& sums,
           const View& d_q, bool resume) {
    const int b = block.b, kv_head = block.kv_head, count = block.tiles, stride = block.parts;
    Range key_tiles{0, 0};
    for (int t = 0; t < count; ++t) {
      Item& item = items_[t];
      item.tile = batch_.query_tile(b, kv_head, block.first_tile + t);
      item.fresh = !resume;
      item.with_faint = false;
      if (item.tile.rows.empty()) continue;
      load_item(item);
      if (d_q && resume) load_matrix(batch_.queries(d_q, item.tile), item.d_q, key_pitch_);
      key_tiles = hull(key_tiles, visibility_.key_tiles(item.tile));
    }
    key_tiles.begin += (block.part + stride - key_tiles.begin % stride) % stride;
    Visit next = visibility_.first_visit(items_, count, key_tiles, stride);
    while (!next.keys.empty()) {
      const Visit visit = next;
      next =
          visibility_.first_visit(items_, count, {visit.key_tile + stride, key_tiles.end}, stride);
      load_keys(b, kv_head, visit.keys);
      ahead_.clear();
      if (next.keys.empty()) {
        look_past_the_keys(block, next_block);
      } else {
        batch_.look_ahead(ahead_, b, kv_head, next.keys);
      }
      for (int t = 0; t < count; ++t) {
        const Span& span = visit.spans[t];
        if (!span.keys.empty()) step(items_[t], span, span.keys.begin - visit.keys.begin, sums);
      }
    }
    for (int t = 0; d_q && t < count; ++t) {
      const Item& item = items_[t];
      const Matrix rows = batch_.queries(d_q, item.tile);
      item.fresh ? fill_matrix(rows, 0) : store_matrix(rows, item.d_q, key_pitch_);
      fill_matrix(batch_.padding(d_q, item.tile), batch_[b].valid ? 0 : kNaN);
    }
  }

 private:
  struct Item {
    QueryTile tile;
    Real *q_for_scores, *d_out_columns, *q_rows, *d_out_rows, *d_q;
    Real max[kQueryTile], log_sum[kQueryTile], delta[kQueryTile];
    bool with_faint;
    bool fresh;  // whether d_q is yet to be written
  };

  void load_item(Item& item) {
    const QueryTile& tile = item.tile;
    const int count = length(tile.rows), first = batch_[tile.b].q_start + tile.rows.begin;
    const Matrix q = batch_.queries(p_.q, tile), d_out = batch_.queries(g_.d_out, tile);
    load_matrix(q, item.q_rows, key_pitch_);
    if (has_few_queries(batch_[tile.b])) {
      load_matrix(q, item.q_for_scores, key_pitch_);
    } else {
      load_words(q, true, item.q_for_scores, kQueryPitch);
    }
    load_matrix(d_out, item.d_out_rows, value_pitch_);
    load_words(d_out, true, item.d_out_columns, kQueryPitch);
    find_delta(item);
    pair_lines(item.q_rows, key_pitch_, count, p_.head_dim);
    pair_lines(item.d_out_rows, value_pitch_, count, p_.value_dim);

    const View& stats = call_.stats;
    for (int i = 0; i < count; ++i) {
      item.max[i] = *stats.at<Real>(0, tile.b, tile.h, first + i);
      item.log_sum[i] = *stats.at<Real>(1, tile.b, tile.h, first + i);
      if (g_.delta) *g_.delta.at<Real>(tile.b, tile.h, first + i) = item.delta[i];
      if (g_.d_lse) item.delta[i] -= *g_.d_lse.at<Real>(tile.b, tile.h, first + i);
    }
    // A maximum of +inf makes every probability 0.
    for (int i = 0; i < whole_vectors(count); ++i) {
      if (i >= count || (item.max[i] == -kInfinity && item.log_sum[i] == 0)) {
        item.max[i] = kInfinity;
        item.log_sum[i] = item.delta[i] = 0;
      }
    }
    item.with_faint = visibility_.needs_faint_keys(tile, item.max);
  }

  // Each row's sum(d_out * out).
  void find_delta(Item& item) {
    const int count = length(item.tile.rows);
    Real* out = values_;
    load_matrix(batch_.queries(call_.out, item.tile), out, value_pitch_);
    for (int first = 0; first < count; first += kLanes) {
      Vec sums[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const int row = (first + i) * value_pitch_, width = first + i < count ? p_.value_dim : 0;
        Vec sum = zero();
        for (int d = row; d < row + width; d += kLanes) {
          sum = fma(load(out + d), load(item.d_out_rows + d), sum);
        }
        sums[i] = sum;
      }
      store(item.delta + first, sum_each(sums));
    }
  }

  void load_keys(int b, int kv_head, Range keys) {
    batch_.load_keys(p_.k, b, kv_head, keys, false, keys_, key_pitch_);
    batch_.load_keys(p_.v, b, kv_head, keys, true, values_, value_pitch_);
    key_rows_ = pair_lanes(keys_, key_room_, key_pitch_, length(keys), p_.head_dim);
    pair_lines(keys_, key_pitch_, length(keys), p_.head_dim);
  }

  void look_past_the_keys(const QueryBlock& block, const QueryBlock& next) {
    for (int t = 0; g_.q && t < block.tiles; ++t) ahead_.add(batch_.queries(g_.q, items_[t].tile));
    for (int t = 0; t < next.tiles; ++t) {
      const QueryTile tile = batch_.query_tile(next.b, next.kv_head, next.first_tile + t);
      ahead_.add(batch_.queries(p_.q, tile));
      ahead_.add(batch_.queries(g_.d_out, tile));
      ahead_.add(batch_.queries(call_.out, tile));
    }
    if (next.b == block.b && next.kv_head == block.kv_head) return;
    const Sequence& s = batch_[next.b];
    const Range keys{0, lesser(s.k_length, kKeyTile)};
    batch_.look_ahead(ahead_, next.b, next.kv_head, keys);
    if (g_.k) ahead_.add(rows_of(g_.k, next.b, next.kv_head, s.k_start, keys));
    if (g_.v) ahead_.add(rows_of(g_.v, next.b, next.kv_head, s.k_start, keys));
  }

  // The span starts at line `first` of the loaded keys.
  void step(Item& item, const Span& span, int first, const KeySums& sums) {
    const ScoreTile tile{item.tile.b, item.tile.h, item.tile.rows, span.keys, false, weights_};
    const int keys = tile.lines(), queries = tile.lanes(), lead = first % kPerWord;
    Lookahead soon;
    look_ahead(soon, p_, tile, span);

    const auto against_queries = [&](const Real* rows, int pitch, const Real* columns, int width,
                                     Real scale, Real* result) {
      multiply(soon.is_pending() ? soon : ahead_, {{rows + first * pitch, pitch, 1},
                                                   {columns, kQueryPitch},
                                                   {result, kQueryPitch},
                                                   keys,
                                                   queries,
                                                   words(width),
                                                   true,
                                                   scale});
    };
    const auto add_to_keys = [&](const Real* scores, const Real* rows, int pitch, int width,
                                 Lines<Real> total) {
      if (!total.data) return;
      multiply(ahead_, {{pair_lanes(scores, room_, kQueryPitch, keys, queries), kQueryPitch, 1},
                        {rows, pitch},
                        {total.data + span.keys.begin * total.pitch, total.pitch},
                        keys,
                        width,
                        words(queries)});
    };

    // The very sums of the forward pass: a huge score must not miss its own row's maximum.
    if (has_few_queries(batch_[tile.b])) {
      few_queries_.score(tile.b, tile.h / p_.group_size(), span.keys, item.q_for_scores, queries,
                         room_);
      load_matrix(buffer_matrix(room_, kKeyPitch, queries, keys).transposed(), weights_,
                  kQueryPitch);
    } else {
      against_queries(key_rows_, key_pitch_, item.q_for_scores, p_.head_dim, Real(p_.scale),
                      weights_);
    }
    make_logits(batch_, tile, span, room_, cap_slopes_);
    against_queries(values_, value_pitch_, item.d_out_columns, p_.value_dim, 1, d_scores_);
    differentiate(item, tile, sums);
    add_to_keys(weights_, item.d_out_rows, value_pitch_, p_.value_dim, sums.v);
    add_to_keys(d_scores_, item.q_rows, key_pitch_, p_.head_dim, sums.k);
    if (!g_.q) return;
    pair_lines(d_scores_, kQueryPitch, keys, queries, lead);
    multiply(ahead_, {{d_scores_, 1, kQueryPitch},
                      {keys_ + first / kPerWord * key_pitch_, key_pitch_},
                      {item.d_q, key_pitch_},
                      queries,
                      p_.head_dim,
                      words(lead + keys),
                      item.fresh});
    item.fresh = false;
  }

  // From the logits and the weights' gradients to the weights and the products' gradients.
  void differentiate(const Item& item, const ScoreTile& tile, const KeySums& sums) {
    const bool in_steps = g_.bias || g_.relative_bias || cap_slopes_;
    const Real scale = Real(p_.scale);
    p_.seed ? through_softmax<true>(item, tile, in_steps ? 1 : scale)
            : through_softmax<false>(item, tile, in_steps ? 1 : scale);
    if (!in_steps) return;
    ScoreTile d_logits = tile;
    d_logits.scores = d_scores_;
    if (g_.bias) add_bias_gradient(g_.bias, d_logits, room_);
    if (g_.relative_bias) {
      add_relative_gradient(sums.relative + tile.h * p_.relative_bias.size[3], p_.relative_radius(),
                            d_logits, batch_[tile.b]);
    }
    d_logits.update([scale, slopes = cap_slopes_](Vec x, int line, int lane) {
      return (slopes ? x * load(slopes + line * kQueryPitch + lane) : x) * splat(scale);
    });
  }

  template <bool kDropout>
  FASTATTN_NOINLINE void through_softmax(const Item& item, const ScoreTile& tile, Real scale) {
    const Dropout dropout(p_, tile);
    const int keys = tile.lines(), queries = tile.lanes();
    const Vec keep_scale = splat(Real(p_.keep_scale));
    for (int lane = 0; lane < queries; lane += kLanes) {
      const Vec top = load(item.max + lane), log_sum = load(item.log_sum + lane);
      const Vec delta = load(item.delta + lane);
      Real *weights = weights_ + lane, *d_scores = d_scores_ + lane;
      in_pieces<4>(keys, [&](auto size, int first) FASTATTN_INLINE_LAMBDA {
        constexpr int kCount = decltype(size)::value;
        Vec x[kCount];
        FASTATTN_UNROLL
        for (int i = 0; i < kCount; ++i) {
          // Stats from another back end may lie a rounding below our own scores.
          x[i] = min(zero(), load(weights + (first + i) * kQueryPitch) - top - log_sum);
        }
        exponentiate(x);
        FASTATTN_UNROLL
        for (int i = 0; i < kCount; ++i) {
          const int at = (first + i) * kQueryPitch;
          Vec weight = x[i], d_weight = load(d_scores + at);
          if constexpr (kDropout) {
            const Vec factor = dropout.kept(keep_scale, first + i, lane);
            weight = weight * factor;
            d_weight = d_weight * factor;
          }
          store(weights + at, weight);
          store(d_scores + at, x[i] * ((d_weight - delta) * splat(scale)));
        }
      });
    }
  }

  const Call& call_;
  const Gradients& g_;
  const Batch& batch_;
  const Problem& p_;
  const Visibility& visibility_;
  const int key_pitch_, value_pitch_;
  Real *keys_, *key_room_, *values_, *weights_, *d_scores_, *cap_slopes_, *room_;
  FewQueries few_queries_;
  const Real* key_rows_ = nullptr;
  Item items_[kMostTilesInBackwardBlock];
  Lookahead ahead_;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
