// The backward pass for a block of query tiles: five products a tile, laid out as in attend.h.
#pragma once

#include "cpu/backward/bias_gradients.h"
#include "cpu/backward/schedule.h"
#include "cpu/tiles/few_queries.h"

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
        key_room_(scratch(kKeyTile * key_pitch_)),
        key_word_room_(scratch(kKeyTile * key_pitch_)),
        value_room_(scratch(kKeyTile * value_pitch_)),
        weights_(scratch(kTileSize)),
        d_scores_(scratch(kTileSize)),
        cap_slopes_(p_.softcap != 0 ? scratch(kTileSize) : nullptr),
        room_(scratch(kTileSize)),
        few_queries_(batch) {
    for (int t = 0; t < most_tiles; ++t) {
      Item& item = items_[t];
      item.q_columns = scratch(greater(p_.head_dim * kQueryPitch, kFewQueries * key_pitch_));
      item.d_out_columns = scratch(greater(p_.value_dim * kQueryPitch, kFewQueries * value_pitch_));
      item.q_room = scratch(kQueryTile * key_pitch_);
      item.d_out_room = scratch(kQueryTile * value_pitch_);
      item.d_q = scratch(kQueryTile * key_pitch_);
    }
  }

  // The gradient of q goes to `d_q`, or with `resume` is added to what that holds.
  void run(const QueryBlock& block, const QueryBlock& next_block, const KeySums& sums,
           const View& d_q, bool resume) {
    const int b = block.b, kv_head = block.kv_head, count = block.tiles, stride = block.parts;
    has_few_queries_ = has_few_queries(batch_[b]);
    Range key_tiles{0, 0};
    for (int t = 0; t < count; ++t) {
      Item& item = items_[t];
      item.tile = batch_.query_tile(b, kv_head, block.first_tile + t);
      item.is_unwritten = !resume;
      item.with_soft_masked = false;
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
      if (!has_few_queries_) read_keys(b, kv_head, visit.keys);
      ahead_.clear();
      if (next.keys.empty()) {
        prefetch_next_block(block, next_block);
      } else if (!has_few_queries_) {
        batch_.look_ahead(ahead_, b, kv_head, next.keys);
      }
      for (int t = 0; t < count; ++t) {
        if (visit.spans[t].keys.empty()) continue;
        Item& item = items_[t];
        const auto take = [&](int lane, Range rows, Span span) {
          step(item, lane, rows, span, span.keys.begin - visit.keys.begin, sums);
        };
        visibility_.in_strips(item.tile, visit.spans[t], item.with_soft_masked, take);
        item.is_unwritten = false;
      }
    }
    for (int t = 0; d_q && t < count; ++t) {
      const Item& item = items_[t];
      const Matrix rows = batch_.queries(d_q, item.tile);
      item.is_unwritten ? fill_matrix(rows, 0) : store_matrix(rows, item.d_q, key_pitch_);
      fill_matrix(batch_.padding(d_q, item.tile), batch_[b].valid ? 0 : kNaN);
    }
  }

 private:
  struct Item {
    QueryTile tile;
    Real *q_columns, *d_out_columns;  // transposed, unless there are few queries
    Real *q_room, *d_out_room, *d_q;
    Lines<const Real> q_rows, d_out_rows;
    Real max[kQueryTile], log_sum[kQueryTile], delta[kQueryTile];
    bool with_soft_masked;
    bool is_unwritten;  // whether d_q is yet to be written
  };

  void load_item(Item& item) {
    const QueryTile& tile = item.tile;
    const int count = length(tile.rows), first = batch_[tile.b].q_start + tile.rows.begin;
    const Matrix q = batch_.queries(p_.q, tile), d_out = batch_.queries(g_.d_out, tile);
    if (has_few_queries_) {
      load_matrix(q, item.q_columns, key_pitch_);
      load_matrix(d_out, item.d_out_columns, value_pitch_);
    } else {
      load_words(q, true, item.q_columns, kQueryPitch);
      load_words(d_out, true, item.d_out_columns, kQueryPitch);
    }
    item.q_rows = read_lines(q, kWidestRight, item.q_room, key_pitch_);
    item.d_out_rows = read_lines(d_out, kWidestRight, item.d_out_room, value_pitch_);
    find_delta(item);
    pair_lines(item.q_room, key_pitch_, count, p_.head_dim);
    pair_lines(item.d_out_room, value_pitch_, count, p_.value_dim);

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
    item.with_soft_masked = visibility_.needs_soft_masked_keys(tile, item.max);
  }

  // Each row's sum(d_out * out).
  void find_delta(Item& item) {
    const int count = length(item.tile.rows);
    const Lines<const Real> out =
        read_lines(batch_.queries(call_.out, item.tile), INT32_MAX, value_room_, value_pitch_);
    for (int first = 0; first < count; first += kLanes) {
      Vec sums[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        Vec sum = zero();
        if (first + i < count) {
          const Real *a = out.from(first + i).data, *b = item.d_out_rows.from(first + i).data;
          for (int d = 0; d < p_.value_dim; d += kLanes) sum = fma(load(a + d), load(b + d), sum);
        }
        sums[i] = sum;
      }
      store(item.delta + first, sum_each(sums));
    }
  }

  void read_keys(int b, int kv_head, Range keys) {
    keys_ = batch_.read_keys(p_.k, b, kv_head, keys, false, kWidestRight, key_room_, key_pitch_);
    values_ =
        batch_.read_keys(p_.v, b, kv_head, keys, true, kWidestLeft, value_room_, value_pitch_);
    key_words_ = {pair_lanes(keys_.data, key_word_room_, key_pitch_, length(keys), p_.head_dim),
                  keys_.pitch};
    pair_lines(key_room_, key_pitch_, length(keys), p_.head_dim);
  }

  void prefetch_next_block(const QueryBlock& block, const QueryBlock& next) {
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

  // The rows start at the item's `lane`, and the span at line `first` of the keys that were read.
  void step(const Item& item, int lane, Range rows, const Span& span, int first,
            const KeySums& sums) {
    Real* d_q = item.d_q + lane * key_pitch_;
    if (item.is_unwritten && (has_few_queries_ || span.keys.empty()))
      fill(d_q, length(rows) * key_pitch_, Real(0));
    if (span.keys.empty()) return;
    const ScoreTile tile{item.tile.b, item.tile.h, rows, span.keys, false, weights_};
    const int keys = tile.lines(), queries = tile.lanes(), lead = first % kPerWord;
    const int kv_head = tile.h / p_.group_size();
    Lookahead soon;
    look_ahead(soon, p_, tile, span);

    // Scores are summed exactly as in the forward pass, or a huge one would miss its row's maximum.
    const auto against_queries = [&](const View& view, Lines<const Real> lines, const Real* columns,
                                     Real scale, Real* result) {
      if (has_few_queries_) {
        few_queries_.score(view, tile.b, kv_head, span.keys, columns, queries, scale, room_);
        const Matrix scores = buffer_matrix(room_, kKeyPitch, queries, keys);
        return load_matrix(scores.transposed(), result, kQueryPitch);
      }
      Product product;
      product.left = {lines.from(first).data, lines.pitch, 1};
      product.right = {columns + lane, kQueryPitch};
      product.result = {result, kQueryPitch};
      product.rows = keys, product.columns = queries, product.depth = words(int(view.size[3]));
      product.overwrite = true;
      product.scale = scale;
      multiply(soon.is_pending() ? soon : ahead_, product);
    };
    const auto add_to_keys = [&](const Real* scores, Lines<const Real> lines, int width,
                                 Lines<Real> total) {
      if (!total.data) return;
      Product product;
      product.left = {pair_lanes(scores, room_, kQueryPitch, keys, queries), kQueryPitch, 1};
      product.right = lines.from(lane / kPerWord);
      product.result = total.from(span.keys.begin);
      product.rows = keys, product.columns = width, product.depth = words(queries);
      multiply(ahead_, product);
    };

    against_queries(p_.k, key_words_, item.q_columns, Real(p_.scale), weights_);
    make_logits(batch_, tile, span, room_, cap_slopes_);
    against_queries(p_.v, values_, item.d_out_columns, 1, d_scores_);
    differentiate(item, tile, sums);
    add_to_keys(weights_, item.d_out_rows, p_.value_dim, sums.v);
    add_to_keys(d_scores_, item.q_rows, p_.head_dim, sums.k);
    if (!g_.q) return;
    if (has_few_queries_) return weigh_keys(tile, kv_head, d_q);
    pair_lines(d_scores_, kQueryPitch, keys, queries, lead);
    Product product;
    product.left = {d_scores_, 1, kQueryPitch};
    product.right = keys_.from(first / kPerWord);
    product.result = {d_q, key_pitch_};
    product.rows = queries, product.columns = p_.head_dim, product.depth = words(lead + keys);
    product.overwrite = item.is_unwritten;
    multiply(ahead_, product);
  }

  // Adds to the gradient of few queries. The tile is summed by itself first, as a product's is.
  void weigh_keys(const ScoreTile& tile, int kv_head, Real* d_q) {
    const int keys = tile.lines(), queries = tile.lanes();
    load_matrix(buffer_matrix(d_scores_, kQueryPitch, keys, queries).transposed(), room_,
                kKeyPitch);
    fill(key_room_, queries * key_pitch_, Real(0));
    few_queries_.weigh(p_.k, tile.b, kv_head, tile.keys, room_, queries, key_room_);
    add_to_matrix(buffer_matrix(d_q, key_pitch_, queries, p_.head_dim), key_room_, key_pitch_);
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
    if (g_.bias) add_bias_gradient(g_.bias, d_logits, batch_[tile.b], room_);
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
      const int row = tile.queries.begin - item.tile.rows.begin + lane;
      const Vec top = load(item.max + row), log_sum = load(item.log_sum + row);
      const Vec delta = load(item.delta + row);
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
  Real *key_room_, *key_word_room_, *value_room_, *weights_, *d_scores_, *cap_slopes_, *room_;
  FewQueries few_queries_;
  bool has_few_queries_ = false;  // if so, k and v are read in place and the next line is unused
  Lines<const Real> keys_{}, key_words_{}, values_{};
  Item items_[kMostTilesInBackwardBlock];
  Lookahead ahead_;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
