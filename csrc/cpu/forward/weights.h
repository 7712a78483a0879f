// A forward pass that writes its probabilities, with the output too if there is room for one.
//
// Tiles go through online softmax as in attend.h and decode.h, and each is kept with the maximum
// that it was taken against. Once a row's sum is known, the row is rescaled and written once.
#pragma once

#include "cpu/forward/attend.h"
#include "cpu/forward/decode.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// Some queries of one sequence, against all the keys, a head at a time.
class WeightRows {
 public:
  // The numbers of room that a job needs. That grows with the keys, so it cannot be scratch memory.
  static int64_t room_for(const Problem& p, int rows, bool averages) {
    return rows * pitch_of(p) * (averages ? 2 : 1) + int64_t(key_tiles_of(p)) * kQueryTile;
  }

  WeightRows(const Batch& batch, const Visibility& visibility, const Output& output, int rows,
             Real* room)
      : floats_{batch},
        batch_(batch),
        p_(batch.p),
        visibility_(visibility),
        output_(output),
        keys_(floats_, p_.k, kForScores),
        values_(floats_, p_.v, kForWeighing),
        few_queries_(batch),
        pitch_(pitch_of(p_)),
        key_tiles_(key_tiles_of(p_)),
        factors_(room),
        rows_(factors_ + int64_t(key_tiles_) * kQueryTile),
        sums_(rows_ + rows * pitch_),
        scores_(scratch(kTileSize)),
        room_(scratch(kTileSize)),
        query_rows_(scratch(kFewQueries * pitch_for(p_.head_dim))),
        weighed_(scratch(kFewQueries * output.pitch)),
        state_{scratch(kQueryTile), scratch(kQueryTile), scratch(kQueryTile * output.pitch)} {
    queries_.allocate(floats_, p_.q, kForScores);
  }

  // Writes the mean over `heads`, which may be a single one, to head `to_head` of `weights`.
  void write(QueryTile tile, Range heads, const View& weights, int to_head) {
    for (tile.h = heads.begin; tile.h < heads.end; ++tile.h) {
      exponentiate_rows(tile);
      normalise_factors(tile, Real(p_.keep_scale / length(heads)));
      const bool is_first = tile.h == heads.begin, is_last = tile.h + 1 == heads.end;
      for (int i = 0; i < length(tile.rows); ++i) {
        Real* const row = (length(heads) > 1 ? sums_ : rows_) + i * pitch_;
        is_first ? rescale<false>(i, row) : rescale<true>(i, row);
        if (!is_last) continue;
        const Range query{tile.rows.begin + i, tile.rows.begin + i + 1};
        store_matrix(rows_of(weights, tile.b, to_head, 0, query), row, pitch_);
      }
      if (output_.view()) output_.write(tile, {tile.b, 0, 0, 1, 0, 1}, state_);
    }
    if (tile.rows.end == tile.owned.end) return;
    fill_matrix(rows_of(weights, tile.b, to_head, 0, {tile.rows.end, tile.owned.end}),
                batch_[tile.b].valid ? 0 : kNaN);
  }

 private:
  static int key_tiles_of(const Problem& p) { return ceil_div(p.max_k, kKeyTile); }

  // A tile's last vector may run past its keys.
  static int64_t pitch_of(const Problem& p) { return pitch_for(p.max_k + kLanes); }

  // Fills `rows_` with e^(score - the row's maximum so far), and `factors_` with those maxima.
  void exponentiate_rows(const QueryTile& tile) {
    fill(state_.max, kQueryTile, -kInfinity);
    fill(state_.sum, kQueryTile, Real(0));
    if (tile.rows.empty()) return;
    const bool decodes = has_few_queries(batch_[tile.b]);
    if (decodes) {
      load_matrix(batch_.queries(p_.q, tile), query_rows_, pitch_for(p_.head_dim));
      fill(state_.values, length(tile.rows) * output_.pitch, Real(0));
    } else {
      queries_.read(batch_.queries(p_.q, tile), kForScores);
    }
    const auto span_of = [&](int key_tile) {
      return key_tile < key_tiles_ ? visibility_.span(tile, key_tile, true) : Span{};
    };
    int written = 0;
    Span next = span_of(0);
    for (int key_tile = 0; key_tile < key_tiles_; ++key_tile) {
      const Span span = next;
      next = span_of(key_tile + 1);
      if (!span.keys.empty()) {
        clear(tile, {written, span.keys.begin});
        decodes ? decode_step(tile, span) : step(tile, span, next.keys, written == 0);
        written = span.keys.end;
      }
      memcpy(factors_ + int64_t(key_tile) * kQueryTile, state_.max, kQueryTile * sizeof(Real));
    }
    clear(tile, {written, whole_vectors(p_.max_k)});
  }

  void step(const QueryTile& queries, const Span& span, Range next_keys, bool is_first) {
    const int b = queries.b, kv_head = queries.h / p_.group_size();
    const ScoreTile tile{b, queries.h, queries.rows, span.keys, false, scores_};
    const Weights weights{scores_, {0, tile.lines()}, {0, tile.lanes()}};
    keys_.read(b, kv_head, span.keys);
    Lookahead ahead;
    look_ahead(ahead, p_, tile, span);
    batch_.look_ahead(ahead, b, kv_head, next_keys);
    keys_.score(ahead, queries_, Real(p_.scale), weights, room_);
    make_logits(batch_, tile, span, room_);
    Real rescale[kQueryTile];
    softmax_step<Floats::kExp>(scores_, tile.lines(), tile.lanes(), state_, rescale);
    if (p_.seed) drop(p_, tile);
    const Matrix by_key = buffer_matrix(scores_, kQueryPitch, tile.lines(), tile.lanes());
    load_matrix(by_key.transposed(), rows_ + span.keys.begin, pitch_);
    if (!output_.view()) return;
    values_.read(b, kv_head, span.keys);
    values_.weigh(ahead, weights, {{state_.values, output_.pitch}, is_first, rescale});
  }

  void decode_step(const QueryTile& queries, const Span& span) {
    const int b = queries.b, kv_head = queries.h / p_.group_size(), pitch = output_.pitch;
    const ScoreTile tile{b, queries.h, queries.rows, span.keys, true, scores_};
    const int rows = tile.lines();
    few_queries_.score(p_.k, b, kv_head, span.keys, query_rows_, rows, Real(p_.scale), scores_);
    make_logits(batch_, tile, span, room_);
    Real rescale[kFewQueries];
    for (int i = 0; i < rows; ++i) {
      rescale[i] =
          row_softmax_step(scores_ + i * kKeyPitch, tile.lanes(), state_.max[i], state_.sum[i]);
    }
    if (p_.seed) drop(p_, tile);
    load_matrix(buffer_matrix(scores_, kKeyPitch, rows, tile.lanes()), rows_ + span.keys.begin,
                pitch_);
    if (!output_.view()) return;
    fill(weighed_, rows * pitch, Real(0));
    few_queries_.weigh(p_.v, b, kv_head, span.keys, scores_, rows, weighed_);
    for (int i = 0; i < rows; ++i) {
      for (int at = i * pitch; at < i * pitch + p_.value_dim; at += kLanes) {
        store(state_.values + at,
              fma(load(state_.values + at), splat(rescale[i]), load(weighed_ + at)));
      }
    }
  }

  void clear(const QueryTile& tile, Range keys) const {
    if (keys.empty()) return;
    for (int i = 0; i < length(tile.rows); ++i) {
      fill(rows_ + i * pitch_ + keys.begin, length(keys), Real(0));
    }
  }

  // Turns each tile's maxima into the factors that make its numbers probabilities, times `scale`.
  void normalise_factors(const QueryTile& tile, Real scale) const {
    const Vec sink = splat(p_.sinks ? *p_.sinks.at<Real>(0, tile.h, 0) : -kInfinity);
    for (int i = 0; i < length(tile.rows); i += kLanes) {
      const Vec row_max = load(state_.max + i), top = finite_max(max(sink, row_max));
      const Vec total = fma(load(state_.sum + i), exp(row_max - top), exp(sink - top));
      // Only an empty row has a sum below 1.
      const Vec factor = splat(scale) / max(splat(1), total);
      for (int key_tile = 0; key_tile < key_tiles_; ++key_tile) {
        Real* const at = factors_ + int64_t(key_tile) * kQueryTile + i;
        store(at, exp(load(at) - top) * factor);
      }
    }
  }

  template <bool kAdds>
  void rescale(int row, Real* to) const {
    const Real *from = rows_ + row * pitch_, *factors = factors_ + row;
    const int keys = p_.max_k;
    for (int first = 0; first < keys; first += kKeyTile, factors += kQueryTile) {
      const Vec factor = splat(*factors);
      for (int j = first; j < lesser(first + kKeyTile, keys); j += kLanes) {
        store(to + j, kAdds ? fma(load(from + j), factor, load(to + j)) : load(from + j) * factor);
      }
    }
  }

  const Floats floats_;
  const Batch& batch_;
  const Problem& p_;
  const Visibility& visibility_;
  const Output& output_;
  FloatQueries queries_;
  FloatKeys keys_, values_;
  FewQueries few_queries_;
  const int64_t pitch_;
  const int key_tiles_;
  Real *const factors_, *const rows_, *const sums_, *const scores_, *const room_;
  Real *const query_rows_, *const weighed_;  // for few queries
  const SoftmaxState state_;
};

// Writes a dense problem's weights as (B,H,L,S), or as (B,1,L,S) for the mean over the heads.
FASTATTN_NOINLINE void write_weights(const AttentionCall& call) {
  const View& weights = call.weights;
  const Batch batch(call);
  const Problem& p = batch.p;
  const Visibility visibility(call, batch, false);
  const Output output(call, batch, false, [](int) { return 1; });
  const int heads = int(weights.size[1]), heads_in_job = p.heads / heads;

  // A mean keeps all the heads in one job, so the threads may need lower tiles to share the work.
  int height = kQueryTile;
  const auto count_jobs = [&] { return int64_t(p.batch) * heads * ceil_div(p.max_q, height); };
  while (batch.threads > 1 && count_jobs() < 2 * batch.threads && height > kStrip) height /= 2;
  const int64_t jobs = count_jobs(), tiles = ceil_div(p.max_q, height);
  const int rows = lesser(height, p.max_q);
  const int64_t room_size = WeightRows::room_for(p, rows, heads_in_job > 1);
  prefer_huge_pages(weights.data,
                    int64_t(p.batch) * heads * p.max_q * p.max_k * size_of(weights.dtype));
  const Buffer<Real> rooms(lesser<int64_t>(batch.threads, jobs) * room_size);

  parallel_for(batch.threads, jobs, [&](int64_t job, int thread) {
    batch.keep_denormals_if_scaled();
    const int b = int(job / tiles / heads), head = int(job / tiles % heads);
    const int first = int(job % tiles) * height;
    const Range owned{first, lesser(first + height, p.max_q)};
    const Range valid{first, clamp(batch[b].q_length, first, owned.end)};
    WeightRows(batch, visibility, output, rows, rooms.data() + thread * room_size)
        .write({b, 0, first / kQueryTile, valid, owned},
               {head * heads_in_job, (head + 1) * heads_in_job}, weights, head);
  });
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
