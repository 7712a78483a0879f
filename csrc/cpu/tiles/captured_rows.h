// The dot products of a score function's captured rows over a tile, and their gradients.
#pragma once

#include "cpu/matrices/product.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// Rows of `score_floats`. As for every load, an address is clamped to the table.
struct CapturedRows {
  const View& table;
  const int64_t* addresses;
  int count;
  uint64_t stride;
  int length;

  int pitch() const { return pitch_for(length); }

  uint64_t address(uint64_t start, int column) const {
    return lesser<uint64_t>(start + column * stride, table.size[3] - 1);
  }

  bool is_one_run(int row) const {
    return stride == 1 && addresses[row] >= 0 && addresses[row] <= table.size[3] - length;
  }

  // A copy in scratch, with zeros up to a whole vector.
  FASTATTN_NOINLINE Real* gathered() const {
    const Real* const data = static_cast<const Real*>(table.data);
    Real* const rows = scratch(count * pitch());
    for (int row = 0; row < count; ++row) {
      Real* const to = rows + row * pitch();
      store(to + whole_vectors(length) - kLanes, zero());
      if (is_one_run(row)) {
        memcpy(to, data + addresses[row], length * sizeof(Real));
      } else {
        for (int n = 0; n < length; ++n) to[n] = data[address(addresses[row], n)];
      }
    }
    return rows;
  }

  FASTATTN_NOINLINE void add_to(double* sums, const Real* rows) const {
    for (int row = 0; row < count; ++row, rows += pitch()) {
      if (is_one_run(row)) {
        double* const to = sums + addresses[row];
        for (int n = 0; n < length; ++n) to[n] += rows[n];
      } else {
        for (int n = 0; n < length; ++n) sums[address(addresses[row], n)] += rows[n];
      }
    }
  }
};

// result = left * right, in floats even where `multiply` would take pairs of bf16.
inline void multiply_floats(Left left, Lines<const Real> right, Lines<Real> result, int rows,
                            int columns, int depth) {
  if constexpr (kFloatsPerWord == 1) {
    Lookahead nothing;
    return multiply(nothing, {Word::kFloat, left, right, result, rows, columns, depth, true});
  }
  for (int row = 0; row < rows; ++row) {
    in_pieces<4>(ceil_div(columns, kLanes), [&](auto size, int first) {
      Vec sums[decltype(size)::value];
      for (Vec& sum : sums) sum = zero();
      for (int step = 0; step < depth; ++step) {
        const Vec factor = splat(left.words[row * left.row_step + step * left.depth_step]);
        const Real* line = right.from(step).data + first * kLanes;
        for (int v = 0; v < size.value; ++v)
          sums[v] = fma(factor, load(line + v * kLanes), sums[v]);
      }
      Real* to = result.from(row).data + first * kLanes;
      for (int v = 0; v < size.value; ++v) store(to + v * kLanes, sums[v]);
    });
  }
}

// Fills a tile with the product of each line's row and each lane's.
inline void dot_rows(const CapturedRows& by_line, const CapturedRows& by_lane, Lines<Real> tile) {
  const ScratchScope scope;
  const int length = by_lane.length, pitch = pitch_for(by_lane.count);
  Real* const columns = scratch(length * pitch);
  const Matrix rows = buffer_matrix(by_lane.gathered(), by_lane.pitch(), by_lane.count, length);
  load_matrix(rows.transposed(), columns, pitch);
  multiply_floats({by_line.gathered(), by_line.pitch(), 1}, {columns, pitch}, tile, by_line.count,
                  by_lane.count, length);
}

// Adds `terms`, which has a row for each of `own` and a column for each of `other`, times `other`.
inline void add_row_gradients(double* sums, const CapturedRows& own, const CapturedRows& other,
                              Left terms) {
  const ScratchScope scope;
  Real* const rows = scratch(own.count * own.pitch());
  multiply_floats(terms, {other.gathered(), other.pitch()}, {rows, own.pitch()}, own.count,
                  own.length, other.count);
  own.add_to(sums, rows);
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
