// The three products of attention in 16-bit or 8-bit integers, with the interface of floats.h.
//
// What integers would get wrong is computed in floats: scores one by one, and weighted sums row by
// row. Each choice depends on the tokens concerned alone, never on the rest of their tile.
#pragma once

#include "cpu/matrices/rounding.h"
#include "cpu/tiles/floats.h"

namespace fastattn::cpu::FASTATTN_UNIT {

static_assert(RowScales::kMostRows >= greater(kKeyTile, kQueryTile));

template <int kPerWord>
class IntegerQueries;
template <int kPerWord>
class IntegerKeys;

template <int kPerWord>
struct Integers {
  using Queries = IntegerQueries<kPerWord>;
  using Keys = IntegerKeys<kPerWord>;
  static constexpr auto kExp = [] {
    if constexpr (kPerWord == 2)
      return kCubicExpSeries;
    else
      return kQuadraticExpSeries;
  }();
  static constexpr bool kCentresKeys = kPerWord == 4;

  const Batch& batch;
  // Taken out of the keys before they are rounded, and added back to the scores. It may be null.
  const Real* key_mean = nullptr;

  // Sets `key_mean` from up to a tile of keys. No query of the job may have any of them hidden.
  void centre_keys(int b, int kv_head, Range keys) {
    if (keys.empty()) return;
    const int width = batch.p.head_dim, pitch = pitch_for(width);
    const Lines<const Real> rows = batch.read_keys(batch.p.k, b, kv_head, keys, false, INT32_MAX,
                                                   scratch(length(keys) * pitch), pitch);
    Real* mean = scratch(pitch);
    for (int d = 0; d < width; d += kLanes) {
      Vec sum = zero();
      for (int key = 0; key < length(keys); ++key) sum = sum + load(rows.from(key).data + d);
      store(mean + d, sum / splat(Real(length(keys))));
    }
    if (largest_magnitude(mean, 0, 1, width) < 0x1p40f) key_mean = mean;
  }

  // A score is computed in floats if rounding would move it by this much, as a root mean square.
  Real most_score_error() const {
    return kPerWord == 4 ? 0.125f : batch.p.q.dtype == DType::kBFloat16 ? 8e-3f : 1e-3f;
  }
};

// A tile of rounded rows: the part that queries and keys have in common.
template <int kPerWord>
struct RoundedRows {
  Lines<const Real> numbers;  // as they were read
  int count, width, pitch;
  RowScales scales;
  Real *number_room, *line_words, *float_rows;

  void allocate(const View& view, int most_rows, Uses uses) {
    width = int(view.size[3]), pitch = pitch_for(width);
    number_room = scratch(most_rows * pitch);
    if (!(uses & kForWeighing)) return;
    line_words = scratch(most_rows / kPerWord * pitch);
    float_rows = scratch(most_rows * pitch);
  }

  void prepare_for_weighing() {
    round_across_rows<kPerWord>(numbers, count, width, scales, {line_words, pitch});
    for (int i = scales.float_rows.begin; i < scales.float_rows.end; ++i) {
      for (int d = 0; d < width; d += kLanes) {
        const bool is_float = scales.error[i] == kInfinity;
        store(float_rows + i * pitch + d, is_float ? load(numbers.from(i).data + d) : zero());
      }
    }
  }

  // Adds the terms of the rows that are left to floats, and says where the others' go. The weight
  // of row `summed.begin` comes first in `weights`.
  Sums weigh_float_rows(Lookahead& ahead, Left weights, int lists, Range summed,
                        const Sums& sums) const {
    const Range rows = intersection(summed, scales.float_rows);
    if (rows.empty()) return sums;
    weights.words += (rows.begin - summed.begin) * weights.depth_step;
    multiply(ahead, product_for_sums(Word::kFloat, weights, lists, {float_rows, pitch}, rows, width,
                                     sums));
    return {sums.result};
  }

  void weigh_words(Lookahead& ahead, Word word, Left weights, const Real* weight_scales, int lists,
                   Range summed, const Sums& sums) const {
    Product product =
        product_for_sums(word, weights, lists, {line_words, pitch}, summed, width, sums);
    product.row_scales = weight_scales;
    multiply(ahead, product);
  }
};

template <int kPerWord>
class IntegerQueries {
 public:
  void allocate(const Integers<kPerWord>& arithmetic, const View& view, Uses uses) {
    arithmetic_ = &arithmetic;
    is_q_ = &view == &arithmetic.batch.p.q;
    rows_.allocate(view, kQueryTile, uses);
    columns_ = scratch(ceil_div(rows_.width, kPerWord) * kQueryPitch);
    float_columns_ = scratch(greater(rows_.width * kQueryPitch, kQueryTile * rows_.pitch));
  }

  void read(const Matrix& rows, Uses uses) {
    const int count = rows_.count = rows.lines, width = rows_.width,
              words = ceil_div(width, kPerWord);
    rows_.numbers = read_lines(rows, INT32_MAX, rows_.number_room, rows_.pitch);
    find_scales<kPerWord>(rows_.numbers, count, width, !is_q_, rows_.scales);
    // The room for floats is free until a score needs them.
    has_float_columns_ = false;
    const int pitch = pitch_for(words);
    round_along_rows<kPerWord>(rows_.numbers, count, width, rows_.scales, 0,
                               {float_columns_, pitch});
    load_matrix(buffer_matrix(float_columns_, pitch, count, words).transposed(), columns_,
                kQueryPitch);
    if (uses & kForWeighing) rows_.prepare_for_weighing();
    if constexpr (kPerWord == 4) find_offsets(words);
  }

  void weigh(Lookahead& ahead, const Weights& tile, const Sums& sums, Real* room) const {
    static_assert(kPerWord == 2);
    const int keys = length(tile.keys), queries = length(tile.queries);
    if (const int used = queries % kLanes) {
      for (int key = 0; key < keys; ++key) {
        Real* last = tile.data + key * kQueryPitch + queries - used;
        store(last, where_less(lane_numbers(), splat(Real(used)), load(last), zero()));
      }
    }
    const Sums rest =
        rows_.weigh_float_rows(ahead, {tile.data, kQueryPitch, 1}, keys, tile.queries, sums);
    constexpr int pitch = pitch_for(kQueryTile / kPerWord);
    Real scales[kKeyTile];
    round_weights_along_lines({tile.data, kQueryPitch}, keys, queries,
                              rows_.scales.scale + tile.queries.begin, scales, {room, pitch});
    rows_.weigh_words(ahead, arithmetic_->batch.word, {room, pitch, 1}, scales, keys, tile.queries,
                      rest);
  }

 private:
  friend class IntegerKeys<kPerWord>;

  // What the keys' unsigned bytes add to each integer sum, and their mean takes from each score.
  void find_offsets(int words) {
    const uint32_t bytes = 0x01010101u * uint32_t(kLeftByteOffset);
    const Real one = 1;
    Real word;
    memcpy(&word, &bytes, sizeof word);
    Product product = product_for_sums(Word::kInt8, {&word, 0, 0}, 1, {columns_, kQueryPitch},
                                       {0, words * kPerWord}, rows_.count, {{excess_, 0}, true});
    product.row_scales = &one;
    Lookahead nothing;
    multiply(nothing, product);
    fill(mean_products_, kQueryTile, Real(0));
    if (const Real* mean = arithmetic_->key_mean) {
      dot_lines(rows_.numbers, {mean, 0}, rows_.count, rows_.width, mean_products_);
    }
  }

  const Real* float_columns() const {
    if (!has_float_columns_) {
      const Matrix rows = buffer_matrix(const_cast<Real*>(rows_.numbers.data), rows_.numbers.pitch,
                                        rows_.count, rows_.width);
      load_matrix(rows.transposed(), float_columns_, kQueryPitch);
      has_float_columns_ = true;
    }
    return float_columns_;
  }

  const Integers<kPerWord>* arithmetic_;
  bool is_q_;
  RoundedRows<kPerWord> rows_;
  Real *columns_, *float_columns_;
  mutable bool has_float_columns_;
  Real excess_[kQueryTile], mean_products_[kQueryTile];
};

template <int kPerWord>
class IntegerKeys {
 public:
  IntegerKeys(const Integers<kPerWord>& arithmetic, const View& view, Uses uses)
      : arithmetic_(arithmetic),
        view_(view),
        uses_(uses),
        is_k_(&view == &arithmetic.batch.p.k),
        word_pitch_(pitch_for(ceil_div(int(view.size[3]), kPerWord))) {
    rows_.allocate(view, kKeyTile, uses);
    if (uses & kForScores) row_words_ = scratch(kKeyTile * word_pitch_);
    if (kPerWord == 4 && is_k_) centred_ = scratch(kKeyTile * rows_.pitch);
  }

  void read(int b, int kv_head, Range keys) {
    const int count = rows_.count = length(keys), width = rows_.width, pitch = rows_.pitch;
    rows_.numbers = arithmetic_.batch.read_keys(view_, b, kv_head, keys, false, INT32_MAX,
                                                rows_.number_room, pitch);
    Lines<const Real> rounded = rows_.numbers;
    if (const Real* mean = is_k_ ? arithmetic_.key_mean : nullptr) {
      for (int key = 0; key < count; ++key) {
        const Real* from = rounded.from(key).data;
        Real* to = centred_ + key * pitch;
        for (int d = 0; d < width; d += kLanes) store(to + d, load(from + d) - load(mean + d));
      }
      rounded = {centred_, pitch};
    }
    find_scales<kPerWord>(rounded, count, width, !is_k_, rows_.scales);
    if (uses_ & kForScores) {
      const Real offset = kPerWord == 4 ? kLeftByteOffset : 0;
      round_along_rows<kPerWord>(rounded, count, width, rows_.scales, offset,
                                 {row_words_, word_pitch_});
    }
    if (uses_ & kForWeighing) rows_.prepare_for_weighing();
  }

  void score(Lookahead& ahead, const IntegerQueries<kPerWord>& queries, Real scale,
             const Weights& tile, Real* room) const {
    const RowScales &own = rows_.scales, &theirs = queries.rows_.scales;
    // A score is in integers if the errors of its two rows multiply to less than this.
    const Real limit =
        is_k_ ? arithmetic_.most_score_error() / (0.41f * ::fabsf(scale)) : kInfinity;
    const auto in_floats = [&](const Weights& to) {
      Product product =
          product_for_scores(Word::kFloat, rows_.numbers, queries.float_columns(), rows_.width, to);
      product.scale = scale;
      multiply(ahead, product);
    };
    if (!(own.least_error * theirs.least_error < limit)) return in_floats(tile);
    in_integers(ahead, queries, scale, tile);
    if (own.most_error * theirs.most_error < limit) return;

    // Often only a few keys are to blame.
    Range keys = tile.keys;
    const auto is_safe = [&](int key) { return own.error[key] * theirs.most_error < limit; };
    while (!keys.empty() && is_safe(keys.begin)) ++keys.begin;
    while (!keys.empty() && is_safe(keys.end - 1)) --keys.end;
    if (keys.empty()) return;
    in_floats({room, keys, tile.queries});
    for (int key = keys.begin; key < keys.end; ++key, room += kQueryPitch) {
      Real* scores = tile.data + (key - tile.keys.begin) * kQueryPitch;
      for (int lane = 0; lane < length(tile.queries); lane += kLanes) {
        const Vec error = splat(own.error[key]) * load(theirs.error + tile.queries.begin + lane);
        store(scores + lane,
              where_less(error, splat(limit), load(scores + lane), load(room + lane)));
      }
    }
  }

  void weigh(Lookahead& ahead, const Weights& tile, const Sums& sums) const {
    const int queries = length(tile.queries);
    const Left weights{tile.data, 1, kQueryPitch};
    const Sums rest = rows_.weigh_float_rows(ahead, weights, queries, tile.keys, sums);
    Real scales[kQueryTile];
    round_weights_across_lines<kPerWord>({tile.data, kQueryPitch}, length(tile.keys), queries,
                                         tile.keys.begin % kPerWord,
                                         rows_.scales.scale + tile.keys.begin, scales);
    rows_.weigh_words(ahead, arithmetic_.batch.word, weights, scales, queries, tile.keys, rest);
  }

 private:
  void in_integers(Lookahead& ahead, const IntegerQueries<kPerWord>& queries, Real scale,
                   const Weights& tile) const {
    Real scales[kQueryTile], zeros[kQueryTile], offsets[kQueryTile];
    for (int lane = 0; lane < length(tile.queries); lane += kLanes) {
      const int query = tile.queries.begin + lane;
      const Vec query_scale = load(queries.rows_.scales.scale + query) * splat(scale);
      store(scales + lane, query_scale);
      if (kPerWord != 4) continue;
      store(zeros + lane, zero() - load(queries.excess_ + query) * query_scale);
      store(offsets + lane, load(queries.mean_products_ + query) * splat(scale));
    }
    Product product = product_for_scores(arithmetic_.batch.word, {row_words_, word_pitch_},
                                         queries.columns_, rows_.width, tile);
    product.row_scales = rows_.scales.scale + tile.keys.begin;
    product.column_scales = scales, product.column_zeros = zeros, product.column_offsets = offsets;
    multiply(ahead, product);
  }

  const Integers<kPerWord>& arithmetic_;
  const View& view_;
  const Uses uses_;
  const bool is_k_;
  const int word_pitch_;
  RoundedRows<kPerWord> rows_;
  Real *row_words_ = nullptr, *centred_ = nullptr;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
