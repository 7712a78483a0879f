// The three products of attention, in floats. integers.h has the same in integers.
#pragma once

#include "cpu/tiles/batch.h"
#include "cpu/vectors/elementary.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// The products for which a tile of rows is needed.
enum Uses {
  kForScores = 1,    // as a factor of q k^T, or of d_out v^T
  kForWeighing = 2,  // as the rows of a weighted sum
  kForBoth = kForScores | kForWeighing,
};

// A tile of scores or of weights. Its lines are keys, and its lanes are queries.
struct Weights {
  Real* data;
  // Counted from the start of the operands.
  Range keys, queries;
};

// Where a weighted sum goes: result = result * factors + sum, or with `overwrite`, the sum alone.
struct Sums {
  Lines<Real> result;
  bool overwrite = false;
  const Real* factors = nullptr;
};

// The product of rows that are summed along their length.
inline Product product_for_scores(Word word, Lines<const Real> keys, const Real* columns, int width,
                                  const Weights& tile) {
  Product product;
  product.word = word;
  product.left = {keys.from(tile.keys.begin).data, keys.pitch, 1};
  product.right = {columns + tile.queries.begin, kQueryPitch};
  product.result = {tile.data, kQueryPitch};
  product.rows = length(tile.keys), product.columns = length(tile.queries);
  product.depth = ceil_div(width, numbers_in(word));
  product.overwrite = true;
  return product;
}

// The product that adds up the `summed` rows, once for each of `count` lists of weights.
inline Product product_for_sums(Word word, Left weights, int count, Lines<const Real> rows,
                                Range summed, int width, const Sums& sums) {
  const int first = summed.begin / numbers_in(word);
  Product product;
  product.word = word;
  product.left = weights;
  product.right = rows.from(first);
  product.result = sums.result;
  product.rows = count, product.columns = width;
  product.depth = ceil_div(summed.end, numbers_in(word)) - first;
  product.overwrite = sums.overwrite;
  product.row_factors = sums.factors;
  return product;
}

class FloatQueries;
class FloatKeys;

// Float arithmetic. The passes take this, or `Integers`, as a template parameter.
struct Floats {
  using Queries = FloatQueries;
  using Keys = FloatKeys;
  static constexpr auto kExp = kExpSeries;
  static constexpr bool kCentresKeys = false;

  const Batch& batch;
};

// Up to a tile of rows of q or d_out.
class FloatQueries {
 public:
  void allocate(const Floats&, const View& view, Uses uses) {
    width_ = int(view.size[3]);
    columns_ = scratch(width_ * kQueryPitch);
    if (uses & kForWeighing) room_ = scratch(kQueryTile * pitch_for(width_));
  }

  void read(const Matrix& rows, Uses uses) {
    if (uses & kForScores) load_words(rows, true, columns_, kQueryPitch);
    if (!(uses & kForWeighing)) return;
    lines_ = read_lines(rows, kWidestRight, room_, pitch_for(width_));
    pair_lines(room_, pitch_for(width_), rows.lines, width_);
  }

  const Real* columns() const { return columns_; }

  // For each key of the tile, a weighted sum of these rows. `room` holds a tile.
  void weigh(Lookahead& ahead, const Weights& tile, const Sums& sums, Real* room) const {
    const int keys = length(tile.keys);
    const Left words{pair_lanes(tile.data, room, kQueryPitch, keys, length(tile.queries)),
                     kQueryPitch, 1};
    multiply(ahead,
             product_for_sums(Word::kFloat, words, keys, lines_, tile.queries, width_, sums));
  }

 private:
  int width_;
  Real *columns_, *room_;
  Lines<const Real> lines_;
};

// Up to a tile of rows of k or v.
class FloatKeys {
 public:
  FloatKeys(const Floats& arithmetic, const View& view, Uses uses)
      : batch_(arithmetic.batch),
        view_(view),
        uses_(uses),
        width_(int(view.size[3])),
        pitch_(pitch_for(width_)),
        room_(scratch(kKeyTile * pitch_)),
        pair_room_(kFloatsPerWord > 1 && uses == kForBoth ? scratch(kKeyTile * pitch_) : nullptr) {}

  void read(int b, int kv_head, Range keys) {
    const bool weighs = uses_ & kForWeighing;
    rows_ = lines_ = batch_.read_keys(view_, b, kv_head, keys, !weighs,
                                      weighs ? kWidestRight : kWidestLeft, room_, pitch_);
    if (uses_ == kForBoth)
      rows_.data = pair_lanes(lines_.data, pair_room_, pitch_, length(keys), width_);
    if (weighs) pair_lines(room_, pitch_, length(keys), width_);
  }

  // Fills the tile with these rows' scaled products with the queries.
  void score(Lookahead& ahead, const FloatQueries& queries, Real scale, const Weights& tile,
             Real* /*room*/) const {
    Product product = product_for_scores(Word::kFloat, rows_, queries.columns(), width_, tile);
    product.scale = scale;
    multiply(ahead, product);
  }

  // For each query of the tile, a weighted sum of these rows. It uses up the tile.
  void weigh(Lookahead& ahead, const Weights& tile, const Sums& sums) const {
    const int queries = length(tile.queries);
    pair_lines(tile.data, kQueryPitch, length(tile.keys), queries,
               tile.keys.begin % kFloatsPerWord);
    multiply(ahead, product_for_sums(Word::kFloat, {tile.data, 1, kQueryPitch}, queries, lines_,
                                     tile.keys, width_, sums));
  }

 private:
  const Batch& batch_;
  const View& view_;
  const Uses uses_;
  const int width_, pitch_;
  Real *room_, *pair_room_;
  Lines<const Real> rows_{}, lines_{};  // words for scores, and for weighted sums
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
