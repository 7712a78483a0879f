// The one matrix product behind all seven of the forward and backward passes.
//
// Operands are made of words. A word is one number, or with FASTATTN_PAIRS two bf16 numbers that
// follow each other along the summed axis. Without pairs, the functions that make them do nothing.
#pragma once

#include "cpu/matrices/prefetch.h"

namespace fastattn::cpu::FASTATTN_UNIT {

#ifdef FASTATTN_PAIRS
constexpr int kPerWord = 2;
FASTATTN_INLINE Vec dot_words(Vec a, Vec b, Vec sum) { return dot_pairs(a, b, sum); }
#else
constexpr int kPerWord = 1;
FASTATTN_INLINE Vec dot_words(Vec a, Vec b, Vec sum) { return fma(a, b, sum); }
#endif

constexpr int words(int numbers) { return ceil_div(numbers, kPerWord); }

// Words for a sum over the lines, in place. With `lead` 1, a line of zeros comes first.
inline void pair_lines([[maybe_unused]] Real* values, [[maybe_unused]] int pitch,
                       [[maybe_unused]] int lines, [[maybe_unused]] int lanes,
                       [[maybe_unused]] int lead = 0) {
#ifdef FASTATTN_PAIRS
  Real* to = values;
  for (int line = -lead; line < lines; line += 2, to += pitch) {
    for (int lane = 0; lane < lanes; lane += kLanes) {
      const Vec even = line >= 0 ? load(values + line * pitch + lane) : zero();
      const Vec odd = line + 1 < lines ? load(values + (line + 1) * pitch + lane) : zero();
      store(to + lane, interleave(even, odd));
    }
  }
#endif
}

// Words for a sum over the lanes: `values` itself, or else written to `room`, which may be it.
inline const Real* pair_lanes(const Real* values, [[maybe_unused]] Real* room,
                              [[maybe_unused]] int pitch, [[maybe_unused]] int lines,
                              [[maybe_unused]] int lanes) {
#ifdef FASTATTN_PAIRS
  for (int line = 0; line < lines; ++line) {
    const Real* from = values + line * pitch;
    for (int lane = 0; lane < lanes; lane += 2 * kLanes) {
      const Vec second = lane + kLanes < lanes ? load(from + lane + kLanes) : zero();
      store(room + line * pitch + lane / 2, concatenate(load(from + lane), second));
    }
  }
  return room;
#else
  return values;
#endif
}

// Loads words for a sum over the lanes of `from`, transposed if asked.
inline void load_words(Matrix from, bool transposed, Real* to, int pitch) {
  // Dense bf16 lines are pairs already, and move as the bits of floats.
  const bool paired = kPerWord == 2 && from.lane_step == 2 && from.lanes % 2 == 0;
  if (paired) from = {from.data, DType::kFloat32, from.lines, from.lanes / 2, from.line_step, 4};
  load_matrix(transposed ? from.transposed() : from, to, pitch);
  if (paired) return;
  if (transposed) {
    pair_lines(to, pitch, from.lanes, from.lines);
  } else {
    pair_lanes(to, to, pitch, from.lines, from.lanes);
  }
}

// The left operand. Its words are broadcast one by one, so it can lie either way round.
struct Left {
  const Real* words;
  int64_t row_step, depth_step;
};

// Lines of whole vectors.
template <class T>
struct Lines {
  T* data;
  int64_t pitch;

  Lines from(int line) const { return {data + line * pitch, pitch}; }
};

// An operand whose lines are further apart than this would crowd a few sets of the cache.
constexpr int kWidestLeft = 1024, kWidestRight = 256;  // in bytes

// Whether a product can read the lines where they lie, which saves a copy.
inline bool is_fit_for_product(const Matrix& lines, int widest) {
  return kPerWord == 1 && lines.dtype == kRealDType && lines.lane_step == sizeof(Real) &&
         lines.lanes % kLanes == 0 && lines.line_step <= widest;
}

inline Lines<const Real> in_place(const Matrix& lines) {
  return {reinterpret_cast<const Real*>(lines.data), lines.line_step / int64_t(sizeof(Real))};
}

// The lines themselves if they are fit, or else a copy in `room`.
inline Lines<const Real> read_lines(const Matrix& lines, int widest, Real* room, int pitch) {
  if (is_fit_for_product(lines, widest)) return in_place(lines);
  load_matrix(lines, room, pitch);
  return {room, pitch};
}

// result = result * row_factors + left * right, or with `overwrite`, left * right * scale.
struct Product {
  Left left;
  Lines<const Real> right;
  Lines<Real> result;
  int rows, columns, depth;
  bool overwrite = false;
  Real scale = 1;
  const Real* row_factors = nullptr;  // none means ones
};

template <int kRows, int kVectors>
FASTATTN_INLINE void multiply_block(const Product& p, int row, int column) {
  Vec sums[kRows][kVectors];
  FASTATTN_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = zero();

  const int64_t row_step = p.left.row_step, depth_step = p.left.depth_step, pitch = p.right.pitch;
  const Real* left = p.left.words + row * row_step;
  const Real* right = p.right.data + column;
  const int depth = p.depth;
  FASTATTN_UNROLL_TWICE
  for (int step = 0; step < depth; ++step) {
    Vec line[kVectors];
    FASTATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) line[v] = load(right + v * kLanes);
    FASTATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec word = splat(left[r * row_step]);
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = dot_words(word, line[v], sums[r][v]);
    }
    left += depth_step;
    right += pitch;
  }

  const int64_t result_pitch = p.result.pitch;
  Real* result = p.result.data + row * result_pitch + column;
  if (p.overwrite) {
    const Vec scale = splat(p.scale);
    FASTATTN_UNROLL
    for (int r = 0; r < kRows; ++r, result += result_pitch) {
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) store(result + v * kLanes, sums[r][v] * scale);
    }
    return;
  }
  const Real* factors = p.row_factors;
  FASTATTN_UNROLL
  for (int r = 0; r < kRows; ++r, result += result_pitch) {
    const Vec factor = splat(factors ? factors[row + r] : 1);
    FASTATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(result + v * kLanes, fma(load(result + v * kLanes), factor, sums[r][v]));
    }
  }
}

// The size of the next block when `left` remain. It avoids a last block too small to fill the
// pipelines.
constexpr int next_block(int left, int most) {
  return left <= most ? left : left < most + most / 2 ? (left + 1) / 2 : most;
}

// A panel that is one vector wide needs more rows to fill the pipelines.
constexpr int most_rows(int vectors) { return vectors == 1 ? 8 : kBlockRows; }

// Does blocks of kRows for as long as that is the size to take, and hands on the rest.
template <int kRows, int kVectors>
FASTATTN_NOINLINE void multiply_rows(const Product& p, Lookahead& ahead, int row, int column) {
  for (; next_block(p.rows - row, most_rows(kVectors)) == kRows; row += kRows) {
    if (ahead.is_pending()) ahead.fetch_during(kRows * kVectors * kLanes * p.depth);
    multiply_block<kRows, kVectors>(p, row, column);
  }
  if constexpr (kRows > 1) {
    if (row < p.rows) multiply_rows<kRows - 1, kVectors>(p, ahead, row, column);
  }
}

// A panel of `right` stays in the first-level cache while all the rows pass over it.
template <int kVectors = kBlockVectors>
void multiply_panels(Lookahead& ahead, const Product& p, int column = 0) {
  const auto next = [&] { return next_block(ceil_div(p.columns - column, kLanes), kBlockVectors); };
  for (; next() == kVectors; column += kVectors * kLanes) {
    multiply_rows<most_rows(kVectors), kVectors>(p, ahead, 0, column);
  }
  if constexpr (kVectors > 1) {
    if (column < p.columns) multiply_panels<kVectors - 1>(ahead, p, column);
  }
}

FASTATTN_NOINLINE void multiply(Lookahead& ahead, const Product& p) {
  if (p.depth > 3) return multiply_panels(ahead, p);
  // So few terms leave only the result's memory to wait for, which is quickest row by row.
  const Product thin = p;  // a copy that no store can change
  for (int row = 0; row < thin.rows; ++row) {
    in_pieces<4>(ceil_div(thin.columns, kLanes), [&](auto size, int first) FASTATTN_INLINE_LAMBDA {
      multiply_block<1, decltype(size)::value>(thin, row, first * kLanes);
    });
  }
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
