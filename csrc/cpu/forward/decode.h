// The forward pass for few queries, where the time goes into reading K and V.
//
// The heads of a group, and the sequences that share pages, take one pass over them.
#pragma once

#include <new>

#include "cpu/forward/attend.h"
#include "cpu/tiles/few_queries.h"
#include "cpu/tiles/scores.h"

namespace fastattn::cpu::FASTATTN_UNIT {

constexpr int kMostDecodeRows = kQueryTile;

// The queries of several heads and sequences, which all have the same length and the same keys.
struct DecodeJob {
  QueryTile tiles[kMostDecodeRows];
  int count;
  Range key_tiles;
  QueryBlock block;  // gives the key head, the part, and the sequence whose keys are read
};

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
  const Real rescale = row_sum == 0 || new_max == row_max ? 1 : weight_of(row_max, new_max);
  row_sum = row_sum * rescale + sum_of_lanes(sum);
  row_max = new_max;
  return rescale;
}

// The state of a job's rows, which both decoders share.
class DecodeRows {
 public:
  void finish() {
    for (int t = 0; t < job_.count; ++t) {
      const int row = t * length_;
      output_.write(tile(t), job_.block, {max_ + row, sum_ + row, totals_ + row * output_.pitch});
    }
  }

 protected:
  // `turn` counts the key heads after the job's own.
  DecodeRows(const Batch& batch, const Visibility& visibility, const Output& output,
             const DecodeJob& job, int turn)
      : batch_(batch),
        p_(batch.p),
        visibility_(visibility),
        output_(output),
        job_(job),
        b_(job.block.b),
        kv_head_(job.block.kv_head + turn),
        first_head_(turn * p_.group_size()),
        length_(batch[b_].q_length),
        rows_(job.count * length_),
        query_pitch_(pitch_for(p_.head_dim)),
        queries_(scratch(rows_ * query_pitch_)),
        scores_(scratch(whole_vectors(rows_) * kKeyPitch)),
        totals_(scratch(rows_ * output.pitch)),
        room_(scratch(length_ * kKeyPitch)) {
    for (int t = 0; t < job.count; ++t) {
      load_matrix(batch_.queries(p_.q, tile(t)), queries_ + t * length_ * query_pitch_,
                  query_pitch_);
    }
    fill(max_, whole_vectors(rows_), -kInfinity);
    fill(sum_, whole_vectors(rows_), Real(0));
    fill(totals_, rows_ * output_.pitch, Real(0));
  }

  QueryTile tile(int t) const {
    QueryTile tile = job_.tiles[t];
    tile.h += first_head_;
    return tile;
  }

  // The keys of the tile that any row sees.
  Range find_spans(int key_tile) {
    Range keys{0, 0};
    for (int t = 0; t < job_.count; ++t) {
      spans_[t] = visibility_.span(tile(t), key_tile, true);
      keys = hull(keys, spans_[t].keys);
    }
    return keys;
  }

  // Whether `to_logits` would do anything.
  bool changes_scores(Range keys) const {
    if (has_score_options(p_)) return true;
    for (int t = 0; t < job_.count; ++t) {
      const Span& span = spans_[t];
      const Range seen = intersection(span.keys, batch_[tile(t).b].keys_seen_by_all(0, length_));
      if (span.masked || span.biased || length(seen) < length(keys)) return true;
    }
    return false;
  }

  ScoreTile scores_of(int t, Range keys) const {
    const QueryTile own = tile(t);
    return {own.b, own.h, own.rows, keys, true, scores_ + t * length_ * kKeyPitch};
  }

  void to_logits(Range keys) {
    for (int t = 0; t < job_.count; ++t) {
      // The scan says nothing of the keys that only other rows see.
      if (length(spans_[t].keys) < length(keys)) spans_[t] = {keys, p_.is_masked(), bool(p_.bias)};
      make_logits(batch_, scores_of(t, keys), spans_[t], room_);
    }
  }

  const Batch& batch_;
  const Problem& p_;
  const Visibility& visibility_;
  const Output& output_;
  const DecodeJob& job_;
  const int b_, kv_head_, first_head_, length_, rows_, query_pitch_;
  Real *queries_, *scores_, *totals_, *room_;
  Span spans_[kMostDecodeRows];
  Real max_[kMostDecodeRows], sum_[kMostDecodeRows], rescale_[kMostDecodeRows];
};

// The decoder for few rows. It has the keys on the lanes, and reads K and V in place.
class Decoder : public DecodeRows {
 public:
  Decoder(const Batch& batch, const Visibility& visibility, const Output& output,
          const DecodeJob& job, int turn, int heads_in_turn)
      : DecodeRows(batch, visibility, output, job, turn),
        weighed_(scratch(rows_ * output.pitch)),
        products_(batch, heads_in_turn) {}

  void step(int key_tile) {
    const Range keys = find_spans(key_tile);
    if (keys.empty()) return;
    products_.score(p_.k, b_, kv_head_, keys, queries_, rows_, Real(p_.scale), scores_);
    if (changes_scores(keys)) to_logits(keys);
    for (int row = 0; row < rows_; ++row) {
      rescale_[row] =
          row_softmax_step(scores_ + row * kKeyPitch, length(keys), max_[row], sum_[row]);
    }
    for (int t = 0; p_.seed && t < job_.count; ++t) drop(p_, scores_of(t, keys));
    weigh(keys);
  }

 private:
  // Adds the weighted values. Each tile is summed by itself first, which keeps the rounding small
  // over a long cache.
  void weigh(Range keys) {
    const int pitch = output_.pitch;
    if (is_unwritten_) {
      is_unwritten_ = false;
      return products_.weigh(p_.v, b_, kv_head_, keys, scores_, rows_, totals_);
    }
    fill(weighed_, rows_ * pitch, Real(0));
    products_.weigh(p_.v, b_, kv_head_, keys, scores_, rows_, weighed_);
    for (int row = 0; row < rows_; ++row) {
      for (int at = row * pitch; at < row * pitch + p_.value_dim; at += kLanes) {
        store(totals_ + at, fma(load(totals_ + at), splat(rescale_[row]), load(weighed_ + at)));
      }
    }
  }

  Real* weighed_;
  FewQueries products_;
  bool is_unwritten_ = true;  // whether `totals_` still holds zeros
};

// The decoder for enough rows to be compute-bound. It has them on the lanes, as `TiledAttention`
// does.
class WideDecoder : public DecodeRows {
 public:
  static constexpr int kLeastRows = 12;

  WideDecoder(const Batch& batch, const Visibility& visibility, const Output& output,
              const DecodeJob& job)
      : DecodeRows(batch, visibility, output, job, 0),
        keys_(Floats{batch}, p_.k, kForScores),
        values_(Floats{batch}, p_.v, kForWeighing),
        weights_(scratch(kTileSize)) {
    // The products may want q in its own dtype.
    Matrix rows = buffer_matrix(scratch(rows_ * query_pitch_), query_pitch_, rows_, p_.head_dim);
    rows.dtype = p_.q.dtype, rows.lane_step = size_of(p_.q.dtype);
    store_matrix(rows, queries_, query_pitch_);
    columns_.allocate(Floats{batch}, p_.q, kForScores);
    columns_.read(rows, kForScores);
  }

  void step(int key_tile) {
    const Range keys = find_spans(key_tile);
    if (keys.empty()) return;
    const int count = length(keys);
    keys_.read(b_, kv_head_, keys);
    values_.read(b_, kv_head_, keys);
    ahead_.clear();
    if (key_tile + 1 < job_.key_tiles.end) {
      batch_.look_ahead(ahead_, b_, kv_head_, {keys.end, keys.end + kKeyTile});
    }
    const Weights weights{weights_, {0, count}, {0, rows_}};
    keys_.score(ahead_, columns_, Real(p_.scale), weights, nullptr);
    if (changes_scores(keys)) {
      // A row's options go by its own head and sequence, so the tile is transposed for them.
      load_matrix(buffer_matrix(weights_, kQueryPitch, count, rows_).transposed(), scores_,
                  kKeyPitch);
      to_logits(keys);
      load_matrix(buffer_matrix(scores_, kKeyPitch, rows_, count).transposed(), weights_,
                  kQueryPitch);
    }
    softmax_step<Floats::kExp>(weights_, count, rows_, {max_, sum_, totals_}, rescale_);
    values_.weigh(ahead_, weights, {{totals_, output_.pitch}, false, rescale_});
  }

 private:
  FloatQueries columns_;
  FloatKeys keys_, values_;
  Real* weights_;
  Lookahead ahead_;
};

// Runs a decode job. `heads` key heads, from the job's on, take turns at each tile of keys. A
// backward pass needs the very scores of `FewQueries` again, so `may_be_wide` is for calls that
// cannot have one.
inline void decode(const Batch& batch, const Visibility& visibility, const Output& output,
                   const DecodeJob& job, int heads, bool may_be_wide) {
  const Range tiles = job.key_tiles;
  if (may_be_wide && heads == 1 && !tiles.empty() &&
      job.count * batch[job.block.b].q_length >= WideDecoder::kLeastRows) {
    WideDecoder decoder(batch, visibility, output, job);
    for (int key_tile = tiles.begin; key_tile < tiles.end; ++key_tile) decoder.step(key_tile);
    return decoder.finish();
  }
  Decoder* decoders = scratch<Decoder>(heads);
  for (int h = 0; h < heads; ++h) {
    new (decoders + h) Decoder(batch, visibility, output, job, h, heads);
  }
  for (int key_tile = tiles.begin; key_tile < tiles.end; ++key_tile) {
    for (int h = 0; h < heads; ++h) decoders[h].step(key_tile);
  }
  for (int h = 0; h < heads; ++h) decoders[h].finish();
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
