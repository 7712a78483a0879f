// The backward pass for a block of query tiles: five products a tile, laid out as in attend.h.
#pragma once

#include "cpu/backward/bias_gradients.h"
#include "cpu/backward/schedule.h"
#include "cpu/tiles/arithmetic.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// Where the gradients of one key head are summed. Null for one that is not wanted.
struct KeySums {
  Lines<Real> k, v;
  double* relative;  // a table for each query head of the whole problem
  double* score_floats;
};

template <class Arithmetic>
class TiledGradients {
 public:
  TiledGradients(const AttentionCall& call, const Gradients& gradients,
                 const Arithmetic& arithmetic, const Visibility& visibility, int most_tiles)
      : call_(call),
        g_(gradients),
        arithmetic_(arithmetic),
        batch_(arithmetic.batch),
        p_(batch_.p),
        visibility_(visibility),
        key_pitch_(pitch_for(p_.head_dim)),
        value_pitch_(pitch_for(p_.value_dim)),
        keys_(arithmetic_, p_.k, kForBoth),
        values_(arithmetic_, p_.v, kForScores),
        row_room_(scratch(2 * kQueryTile * greater(key_pitch_, value_pitch_))),
        weights_(scratch(kTileSize)),
        d_scores_(scratch(kTileSize)),
        kept_(p_.softcap != 0 || p_.score_program ? scratch(kTileSize) : nullptr),
        room_(scratch(kTileSize)),
        few_queries_(batch_) {
    for (int t = 0; t < most_tiles; ++t) {
      Item& item = items_[t];
      item.q.allocate(arithmetic_, p_.q, kForBoth);
      item.d_out.allocate(arithmetic_, g_.d_out, kForBoth);
      item.few_q = scratch(kFewQueries * key_pitch_);
      item.few_d_out = scratch(kFewQueries * value_pitch_);
      item.d_q = scratch(kQueryTile * key_pitch_);
    }
  }

  // Differentiates one block. The gradient of q goes to `d_q`, or with `resume` is added to it.
  void run(const QueryBlock& block, const QueryBlock& next_block, const KeySums& sums,
           const View& d_q, bool resume) {
    const int b = block.b, kv_head = block.kv_head, count = block.tiles, stride = block.parts;
    has_few_queries_ = has_few_queries(batch_[b]);
    Range key_tiles{0, 0};
    for (int t = 0; t < count; ++t) {
      Item& item = items_[t];
      item.tile = batch_.query_tile(b, kv_head, block.first_tile + t);
      item.is_unwritten = !resume;
      item.with_suppressed = false;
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
      if (!has_few_queries_) {
        keys_.read(b, kv_head, visit.keys);
        values_.read(b, kv_head, visit.keys);
      }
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
        visibility_.in_strips(item.tile, visit.spans[t], item.with_suppressed, take);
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
    typename Arithmetic::Queries q, d_out;
    Real *few_q, *few_d_out;  // the rows as floats, if there are few queries
    Real* d_q;
    Real max[kQueryTile], log_sum[kQueryTile], delta[kQueryTile];
    bool with_suppressed;
    bool is_unwritten;  // whether d_q is yet to be written
  };

  void load_item(Item& item) {
    const QueryTile& tile = item.tile;
    const int count = length(tile.rows), first = batch_[tile.b].q_start + tile.rows.begin;
    const Matrix q = batch_.queries(p_.q, tile), d_out = batch_.queries(g_.d_out, tile);
    if (has_few_queries_) {
      load_matrix(q, item.few_q, key_pitch_);
      load_matrix(d_out, item.few_d_out, value_pitch_);
    }
    item.q.read(q, has_few_queries_ ? kForWeighing : kForBoth);
    item.d_out.read(d_out, has_few_queries_ ? kForWeighing : kForBoth);
    // Each row's sum(d_out * out).
    dot_lines(read_lines(batch_.queries(call_.out, tile), INT32_MAX, row_room_, value_pitch_),
              read_lines(d_out, INT32_MAX, row_room_ + kQueryTile * value_pitch_, value_pitch_),
              count, p_.value_dim, item.delta);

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
    item.with_suppressed = visibility_.needs_suppressed_keys(tile, item.max);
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

  // Differentiates one tile of scores. Its rows start at the item's `lane`, and its span at line
  // `first` of the keys that were read.
  void step(const Item& item, int lane, Range rows, const Span& span, int first,
            const KeySums& sums) {
    Real* d_q = item.d_q + lane * key_pitch_;
    if (item.is_unwritten && (has_few_queries_ || span.keys.empty()))
      fill(d_q, length(rows) * key_pitch_, Real(0));
    if (span.keys.empty()) return;
    const ScoreTile tile{item.tile.b, item.tile.h, rows, span.keys, false, weights_};
    const int keys = tile.lines(), queries = tile.lanes();
    const Weights weights{weights_, {first, first + keys}, {lane, lane + queries}};
    const Weights d_scores{d_scores_, weights.keys, weights.queries};
    const int kv_head = tile.h / p_.group_size();
    Lookahead soon;
    look_ahead(soon, p_, tile, span);

    // Scores are summed exactly as in the forward pass, or a huge one would miss its row's maximum.
    const auto score = [&](const View& view, const auto& rows, const auto& columns,
                           const Real* few_rows, Real scale, const Weights& result) {
      if (!has_few_queries_)
        return rows.score(soon.is_pending() ? soon : ahead_, columns, scale, result, room_);
      few_queries_.score(view, tile.b, kv_head, span.keys, few_rows, queries, scale, room_);
      load_matrix(buffer_matrix(room_, kKeyPitch, queries, keys).transposed(), result.data,
                  kQueryPitch);
    };

    score(p_.k, keys_, item.q, item.few_q, Real(p_.scale), weights);
    make_logits(batch_, tile, span, room_, kept_);
    score(p_.v, values_, item.d_out, item.few_d_out, 1, d_scores);
    differentiate(item, tile, sums);
    if (sums.v.data) item.d_out.weigh(ahead_, weights, {sums.v.from(span.keys.begin)}, room_);
    if (sums.k.data) item.q.weigh(ahead_, d_scores, {sums.k.from(span.keys.begin)}, room_);
    if (!g_.q) return;
    if (has_few_queries_) return weigh_keys(tile, kv_head, d_q);
    keys_.weigh(ahead_, d_scores, {{d_q, key_pitch_}, item.is_unwritten});
  }

  // Adds to the gradient of few queries. The tile is summed by itself first, as a product's is.
  void weigh_keys(const ScoreTile& tile, int kv_head, Real* d_q) {
    const int keys = tile.lines(), queries = tile.lanes();
    load_matrix(buffer_matrix(d_scores_, kQueryPitch, keys, queries).transposed(), room_,
                kKeyPitch);
    fill(row_room_, queries * key_pitch_, Real(0));
    few_queries_.weigh(p_.k, tile.b, kv_head, tile.keys, room_, queries, row_room_);
    add_to_matrix(buffer_matrix(d_q, key_pitch_, queries, p_.head_dim), row_room_, key_pitch_);
  }

  // Turns the logits into weights, and the weights' gradients into those of the products.
  void differentiate(const Item& item, const ScoreTile& tile, const KeySums& sums) {
    const bool in_steps = g_.bias || g_.relative_bias || kept_;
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
    if (p_.score_program) differentiate_score_function(batch_, d_logits, kept_, sums.score_floats);
    d_logits.update([scale, slopes = p_.softcap != 0 ? kept_ : nullptr](Vec x, int line, int lane) {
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
        exponentiate<Arithmetic::kExp>(x);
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

  const AttentionCall& call_;
  const Gradients& g_;
  const Arithmetic arithmetic_;
  const Batch& batch_;
  const Problem& p_;
  const Visibility& visibility_;
  const int key_pitch_, value_pitch_;
  typename Arithmetic::Keys keys_, values_;
  Real *row_room_, *weights_, *d_scores_;
  Real* kept_;  // by `make_logits`
  Real* room_;
  FewQueries few_queries_;
  bool has_few_queries_ = false;  // if so, k and v are read in place by `few_queries_`
  Item items_[kMostTilesInBackwardBlock];
  Lookahead ahead_;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
