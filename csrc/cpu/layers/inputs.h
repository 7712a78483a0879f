// Turns rows of a linear layer's input into the words that the weights multiply.
#pragma once

#include "cpu/layers/rows.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// With more rows than this, it is faster to put the rows on the lanes.
constexpr int kFewRows = lesser(kLanes * 7 / 2, 40);

// 8-bit weights multiply 16-bit inputs. This many of their products fit in 32 bits.
constexpr int kMostTerms = 512;

#ifdef FASTATTN_INTEGERS
// Rounds a row to 16-bit integers in place, and gives their step. That is NaN if the row is not
// finite.
inline Real round_row(Real* row, int width) {
  // Integer rows are whole cache lines of bytes, so they have four vectors or more.
  const Real largest = largest_magnitude(row, 4 * kLanes, width / (4 * kLanes), 4 * kLanes);
  // A row of zeros, or of nearly nothing, must not overflow the step's inverse.
  const Real step = greater(largest / 32766, Real(0x1p-126));
  const Vec inverse = splat(1 / step), rounder = splat(0x1.8p23f);
  for (int i = 0; i < width; i += kLanes) {
    store_halves(row + i / 2, fma(load(row + i), inverse, rounder));
  }
  return step;
}
#else
Real round_row(Real* row, int width);  // never called
#endif

// A vector of words from dense weights.
template <Word kWord, class T>
FASTATTN_INLINE Vec load_weights(const T* weights) {
#if defined(FASTATTN_INTEGERS) && !defined(FASTATTN_NEON)
  if constexpr (kWord != Word::kFloat) return load_as_halves(weights);
#endif
  return load(weights);
}

template <Word kWord, class V>
FASTATTN_INLINE V as_floats(V sums) {
  if constexpr (kWord != Word::kFloat) return from_integers(sums);
  return sums;
}

template <Word kWord>
class InputRows {
 public:
  explicit InputRows(const LinearCall& call)
      : x_(call.x), width_(columns_of(x_)), norm_(call.norm_before, width_) {}

  // Each line is filled up with zeros to its pitch. `steps` takes what each row's integers count.
  void read(Range rows, Lines<Real> to, Real* steps) const {
    load_matrix(part_of(x_, rows, {0, width_}), to.data, to.pitch);
    for (int i = 0; i < length(rows); ++i) {
      Real* row = to.from(i).data;
      norm_.apply(row);
      fill(row + width_, to.pitch - width_, Real(0));
      steps[i] = 1;
      if constexpr (kWord != Word::kFloat) steps[i] = round_row(row, width_);
    }
  }

 private:
  const View& x_;
  const int width_;
  const RowNorm norm_;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
