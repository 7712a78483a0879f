// The one matrix product behind all seven of the forward and backward passes.
#pragma once

#include "cpu/matrices/prefetch.h"
#include "cpu/matrices/words.h"

namespace fastattn::cpu::FASTATTN_UNIT {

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
constexpr int kWidestLeft = 2048, kWidestRight = 256;  // in bytes

// Whether a product can read the lines where they lie, which saves a copy.
inline bool is_fit_for_product(const Matrix& lines, int widest) {
  return kFloatsPerWord == 1 && lines.dtype == kRealDType && lines.lane_step == sizeof(Real) &&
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

// Each line's dot product with its counterpart. A pitch of 0 repeats one line.
inline void dot_lines(Lines<const Real> a, Lines<const Real> b, int lines, int lanes,
                      Real* result) {
  for (int first = 0; first < lines; first += kLanes) {
    Vec sums[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      Vec sum = zero();
      if (first + i < lines) {
        const Real *x = a.from(first + i).data, *y = b.from(first + i).data;
        for (int d = 0; d < lanes; d += kLanes) sum = fma(load(x + d), load(y + d), sum);
      }
      sums[i] = sum;
    }
    store(result + first, sum_each(sums));
  }
}

// result = result * row_factors + left * right, or with `overwrite`, left * right * scale.
struct Product {
  Word word = Word::kFloat;
  Left left;
  Lines<const Real> right;
  Lines<Real> result;
  int rows, columns, depth;  // the depth counts words
  bool overwrite = false;
  Real scale = 1;                     // for floats
  const Real* row_factors = nullptr;  // none means ones

  // An integer sum stands for sum * row_scale. With column scales, which need `overwrite`, it
  // stands for sum * column_scale * row_scale, or in 8 bits for (sum * column_scale + column_zero)
  // * row_scale + column_offset.
  const Real *row_scales = nullptr, *column_scales = nullptr;
  const Real *column_zeros = nullptr, *column_offsets = nullptr;
};

// Writes a block of integer sums to the result.
template <Word kWord, class V, int kRows, int kVectors>
FASTATTN_INLINE void store_integer_sums(const Product& p, int row, int column,
                                        V (&sums)[kRows][kVectors]) {
  const int64_t pitch = p.result.pitch;
  const Real* row_scales = p.row_scales + row;
  Real* result = p.result.data + row * pitch + column;
  if (p.column_scales) {
    FASTATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int at = column + v * kLanes;
      const Vec column_scale = load(p.column_scales + at);
      const Vec column_zero = kWord == Word::kInt8 ? load(p.column_zeros + at) : zero();
      const Vec offset = kWord == Word::kInt8 ? load(p.column_offsets + at) : zero();
      FASTATTN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec sum = from_integers(sums[r][v]), row_scale = splat(row_scales[r]);
        store(result + r * pitch + v * kLanes,
              kWord == Word::kInt8 ? fma(fma(sum, column_scale, column_zero), row_scale, offset)
                                   : sum * column_scale * row_scale);
      }
    }
    return;
  }
  FASTATTN_UNROLL
  for (int r = 0; r < kRows; ++r, result += pitch) {
    const Vec row_scale = splat(row_scales[r]);
    const auto add_to = [&](auto before) FASTATTN_INLINE_LAMBDA {
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(result + v * kLanes,
              fma(from_integers(sums[r][v]), row_scale, before(result + v * kLanes)));
      }
    };
    if (p.overwrite) {
      add_to([](const Real*) { return zero(); });
    } else if (p.row_factors) {
      add_to(
          [factor = splat(p.row_factors[row + r])](const Real* at) { return load(at) * factor; });
    } else {
      add_to([](const Real* at) { return load(at); });
    }
  }
}

// The micro-kernel: a block of the product, which stays in the registers.
template <Word kWord, class T, int kRows, int kVectors>
FASTATTN_INLINE void sum_block(Left left, Lines<const T> right, int depth,
                               Vec (&sums)[kRows][kVectors]) {
  FASTATTN_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = zero();
  for (int step = 0; step < depth; ++step) {
    Vec line[kVectors];
    FASTATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) line[v] = load(right.data + v * kLanes);
    FASTATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec word = splat(left.words[r * left.row_step]);
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = dot_words<kWord>(word, line[v], sums[r][v]);
    }
    left.words += left.depth_step;
    right.data += right.pitch;
  }
}

template <Word kWord, int kRows, int kVectors>
FASTATTN_INLINE void multiply_block(const Product& p, int row, int column) {
  Vec sums[kRows][kVectors];
  sum_block<kWord>({p.left.words + row * p.left.row_step, p.left.row_step, p.left.depth_step},
                   Lines<const Real>{p.right.data + column, p.right.pitch}, p.depth, sums);
  if constexpr (kWord != Word::kFloat) return store_integer_sums<kWord>(p, row, column, sums);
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

// A narrow panel needs more rows to fill the pipelines. Two vectors get them if registers allow.
constexpr int most_rows(int vectors) {
  return vectors == 1 || (vectors == 2 && kBlockVectors == 4) ? 8 : kBlockRows;
}

// Only some heights are compiled: the most that fit, and the powers of two below that.
constexpr int next_height(int rows) { return rows > 4 ? 4 : rows / 2; }

// Does blocks of kRows, and hands on the rest. It leaves two blocks of four in place of a last
// block too small to fill the pipelines.
template <Word kWord, int kRows, int kVectors>
FASTATTN_NOINLINE void multiply_rows(const Product& product, Lookahead& ahead, int row,
                                     int column) {
  const Product p = product;  // a copy that no store can change
  for (; p.rows - row >= kRows && (kRows != 6 || p.rows - row != 8); row += kRows) {
    if (ahead.is_pending()) ahead.fetch_during(kRows * kVectors * kLanes * p.depth);
    multiply_block<kWord, kRows, kVectors>(p, row, column);
  }
  if constexpr (kRows > 1) {
    if (row < p.rows)
      multiply_rows<kWord, next_height(kRows), kVectors>(product, ahead, row, column);
  }
}

// Multiplies a panel of `right` at a time, which stays in the first-level cache while all the rows
// pass over it.
template <Word kWord, int kVectors = kBlockVectors>
void multiply_panels(Lookahead& ahead, const Product& p, int column = 0) {
  const auto next = [&] { return next_block(ceil_div(p.columns - column, kLanes), kBlockVectors); };
  for (; next() == kVectors; column += kVectors * kLanes) {
    multiply_rows<kWord, most_rows(kVectors), kVectors>(p, ahead, 0, column);
  }
  if constexpr (kVectors > 1) {
    if (column < p.columns) multiply_panels<kWord, kVectors - 1>(ahead, p, column);
  }
}

template <Word kWord>
void multiply_if_built(Lookahead& ahead, const Product& p) {
  if constexpr (is_built(kWord)) multiply_panels<kWord>(ahead, p);
}

FASTATTN_NOINLINE void multiply(Lookahead& ahead, const Product& p) {
  if (p.word == Word::kInt16) return multiply_if_built<Word::kInt16>(ahead, p);
  if (p.word == Word::kInt16WithoutVnni)
    return multiply_if_built<Word::kInt16WithoutVnni>(ahead, p);
  if (p.word == Word::kInt8) return multiply_if_built<Word::kInt8>(ahead, p);
  if (p.depth > 3) return multiply_panels<Word::kFloat>(ahead, p);
  // So few terms leave only the result's memory to wait for, which is quickest row by row.
  const Product thin = p;  // a copy that no store can change
  for (int row = 0; row < thin.rows; ++row) {
    in_pieces<4>(ceil_div(thin.columns, kLanes), [&](auto size, int first) FASTATTN_INLINE_LAMBDA {
      multiply_block<Word::kFloat, 1, decltype(size)::value>(thin, row, first * kLanes);
    });
  }
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
