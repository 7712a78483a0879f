// Whole rows in fp32: room for them, and their norms.
#pragma once

#include "cpu/layers/api.h"
#include "cpu/matrices/product.h"

namespace fastattn::cpu::FASTATTN_UNIT {

FASTATTN_INLINE int columns_of(const View& view) { return int(view.size[3]); }

inline Matrix part_of(const View& view, Range rows, Range columns) {
  return part_of(view, 0, 0, rows, columns);
}

// Uninitialised floats that last for a job. Rows can be of any width, so scratch may not hold them.
class Room {
 public:
  explicit Room(int64_t count)
      : heap_(count > kMostScratch ? count : 0),
        data_(count > kMostScratch ? heap_.data() : scratch(int(count))) {}

  Real* data() const { return data_; }

 private:
  static constexpr int64_t kMostScratch = kScratchBytes / sizeof(Real) / 16;
  Buffer<Real> heap_;
  Real* data_;
};

// Some entries of a vector, or `absent` for each if there is none.
inline void load_entries(const View& vector, Range entries, Real absent, Real* to) {
  if (vector) return load_matrix(part_of(vector, {0, 1}, entries), to, 0);
  fill(to, whole_vectors(length(entries)), absent);
}

// LayerNorm or RMSNorm, on rows whose last vector is filled up with zeros.
class RowNorm {
 public:
  RowNorm(const Norm& norm, int width)
      : norm_(norm),
        width_(norm.is_present ? width : 0),
        padded_(whole_vectors(width_)),
        room_(2 * int64_t(padded_)) {
    Real* weight = room_.data();
    load_entries(norm.weight, {0, width_}, 1, weight);
    load_entries(norm.bias, {0, width_}, 0, weight + padded_);
    if (norm.weight_offset == 0) return;
    for (int i = 0; i < width_; ++i) weight[i] += Real(norm.weight_offset);
  }

  void apply(Real* row) const {
    if (width_ == 0) return;
    if (norm_.centres) {
      const Vec mean = splat(mean_of(row, [](Vec x) { return x; }));
      for (int i = 0; i < padded_; i += kLanes) store(row + i, load(row + i) - mean);
      fill(row + width_, padded_ - width_, Real(0));
    }
    const Real variance = mean_of(row, [](Vec x) { return x * x; });
    const Vec scale = splat(1 / ::sqrtf(variance + Real(norm_.eps)));
    const Real *weight = room_.data(), *bias = weight + padded_;
    for (int i = 0; i < padded_; i += kLanes) {
      store(row + i, fma(load(row + i) * scale, load(weight + i), load(bias + i)));
    }
    fill(row + width_, padded_ - width_, Real(0));
  }

 private:
  template <class F>
  FASTATTN_INLINE Real mean_of(const Real* row, F f) const {
    Vec sums[4] = {zero(), zero(), zero(), zero()};
    in_pieces<4>(padded_ / kLanes, [&](auto size, int first) FASTATTN_INLINE_LAMBDA {
      FASTATTN_UNROLL
      for (int i = 0; i < size.value; ++i) sums[i] = sums[i] + f(load(row + (first + i) * kLanes));
    });
    return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / Real(width_);
  }

  const Norm& norm_;
  const int width_, padded_;
  const Room room_;
};

// How many threads pay for their waking, for work that costs about this many multiply-adds.
inline int threads_for(double work, int most) { return int(clamp<double>(work / 2e5, 1, most)); }

// Part `index` of `count` things, cut into `parts` at multiples of `unit`.
inline Range share_of(int count, int64_t index, int64_t parts, int unit) {
  const int64_t units = ceil_div(count, unit);
  return {int(units * index / parts * unit),
          int(lesser<int64_t>(units * (index + 1) / parts * unit, count))};
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
