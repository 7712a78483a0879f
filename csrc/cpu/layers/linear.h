// A linear layer with what surrounds it: cuts it into jobs, and finishes their sums.
#pragma once

#include "cpu/layers/few_rows.h"
#include "cpu/layers/many_rows.h"
#include "cpu/vectors/activations.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// The rows of a job, which stay in the second-level cache while the weights pass.
constexpr int kMostRows = 128;

// Replaces each vector of each line with f(it, its line, its column).
template <class F>
FASTATTN_INLINE void transform(Lines<Real> values, int lines, int columns, F f) {
  for (int line = 0; line < lines; ++line) {
    Real* row = values.from(line).data;
    for (int i = 0; i < columns; i += kLanes) store(row + i, f(load(row + i), line, i));
  }
}

FASTATTN_NOINLINE void activate(Activation kind, Lines<Real> values, int lines, int columns) {
  const auto each = [&](auto f) FASTATTN_INLINE_LAMBDA {
    transform(values, lines, columns, [=](Vec x, int, int) FASTATTN_INLINE_LAMBDA { return f(x); });
  };
  if (kind == Activation::kRelu) each([](Vec x) { return max(zero(), x); });
  if (kind == Activation::kGelu) each([](Vec x) FASTATTN_INLINE_LAMBDA { return gelu(x); });
  if (kind == Activation::kGeluTanh)
    each([](Vec x) FASTATTN_INLINE_LAMBDA { return gelu_by_tanh(x); });
  if (kind == Activation::kSilu || kind == Activation::kQuickGelu) {
    const Vec slope = splat(kind == Activation::kSilu ? 1 : 1.702f);
    each([=](Vec x) FASTATTN_INLINE_LAMBDA { return x * logistic(x * slope); });
  }
}

// Some rows times some features. `Rows` is `FewRows` or `ManyRows`.
template <class Rows>
class LinearJob {
 public:
  LinearJob(const LinearCall& call, Range rows)
      : call_(call),
        rows_(rows),
        count_(length(rows)),
        inputs_(call, rows, steps_),
        values_{scratch(count_ * kPitch), kPitch},
        others_{scratch(count_ * kPitch), kPitch} {}

  // The columns count through all the weights, side by side.
  void run(Range columns) {
    const int count = call_.is_gated ? 1 : call_.weight_count;
    for (int i = 0, start = 0; i < count; start += call_.weights[i++].features()) {
      const Weight& weight = call_.weights[i];
      const Range own =
          intersection({columns.begin - start, columns.end - start}, {0, weight.features()});
      for (int first = own.begin; first < own.end; first += Rows::kMostFeatures) {
        const Range features{first, lesser(first + Rows::kMostFeatures, own.end)};
        project(weight, features, values_);
        activate(call_.activation, values_, count_, length(features));
        finish(features, {start + features.begin, start + features.end});
      }
    }
  }

 private:
  static constexpr int kPitch = pitch_for(Rows::kMostFeatures);

  void project(const Weight& weight, Range features, Lines<Real> sums) {
    Lookahead vectors;  // these two arrive while the sums are taken
    if (weight.scales) vectors.add(part_of(weight.scales, {0, 1}, features));
    if (weight.bias) vectors.add(part_of(weight.bias, {0, 1}, features));
    vectors.fetch(2 * kPitch * sizeof(Real));
    inputs_.sum(weight.matrix, features, sums);
    if (!weight.scales && !weight.bias) return;
    Real scales[kPitch], bias[kPitch];
    load_entries(weight.scales, features, 1, scales);
    load_entries(weight.bias, features, 0, bias);
    transform(sums, count_, length(features), [&](Vec x, int row, int i) {
      return fma(x * splat(steps_[row]), load(scales + i), load(bias + i));
    });
  }

  void finish(Range features, Range columns) {
    const int width = length(columns);
    const auto multiply_by = [&](Lines<Real> factors) {
      transform(values_, count_, width,
                [=](Vec x, int row, int i) { return x * load(factors.from(row).data + i); });
    };
    if (call_.is_gated) {
      project(call_.weights[1], features, others_);
      multiply_by(others_);
    }
    if (call_.gain) {
      load_entries(call_.gain, columns, 1, others_.data);
      multiply_by({others_.data, 0});
    }
    if (call_.residual && (call_.norms_sum || !call_.norm_after.is_present)) {
      load_matrix(part_of(call_.residual, rows_, columns), others_.data, kPitch);
      transform(values_, count_, width, [residual = others_](Vec x, int row, int i) {
        return x + load(residual.from(row).data + i);
      });
    }
    store_matrix(part_of(call_.out, rows_, columns), values_.data, kPitch);
  }

  const LinearCall& call_;
  const Range rows_;
  const int count_;
  Real steps_[kMostRows];
  Rows inputs_;
  const Lines<Real> values_, others_;
};

// 8-bit weights take integer products where those are faster, and whole cache lines allow them.
inline Word word_for(const LinearCall& call) {
  for (int i = 0; i < call.weight_count; ++i) {
    const View& matrix = call.weights[i].matrix;
    const bool is_fit = matrix.stride[3] == 1 && columns_of(matrix) % kCacheLine == 0;
    if (matrix.dtype != DType::kInt8 || !is_fit) return Word::kFloat;
  }
  if (call.has_dot_products && is_built(Word::kInt16)) return Word::kInt16;
  return is_built(Word::kInt16WithoutVnni) ? Word::kInt16WithoutVnni : Word::kFloat;
}

template <Word kWord>
void run_if_built(const LinearCall& call, Range rows, Range columns) {
  if constexpr (is_built(kWord)) {
    if (call.x.size[2] <= kFewRows) return LinearJob<FewRows<kWord>>(call, rows).run(columns);
    LinearJob<ManyRows<kWord>>(call, rows).run(columns);
  }
}

inline void normalise_output(const LinearCall& call) {
  const int rows = int(call.out.size[2]), width = columns_of(call.out);
  const int threads = threads_for(16.0 * rows * width, call.threads);
  parallel_for(threads, threads, [&](int64_t job, int) {
    keep_denormals();
    const RowNorm norm(call.norm_after, width);
    const Room values(whole_vectors(width)), residual(whole_vectors(width));
    const Range own = share_of(rows, job, threads, 1);
    for (int i = own.begin; i < own.end; ++i) {
      const Matrix row = part_of(call.out, {i, i + 1}, {0, width});
      load_matrix(row, values.data(), 0);
      norm.apply(values.data());
      if (call.residual && !call.norms_sum) {
        load_matrix(part_of(call.residual, {i, i + 1}, {0, width}), residual.data(), 0);
        transform({values.data(), 0}, 1, width,
                  [&](Vec x, int, int at) { return x + load(residual.data() + at); });
      }
      store_matrix(row, values.data(), 0);
    }
  });
}

inline void linear(const LinearCall& call) {
  const int rows = int(call.x.size[2]), depth = columns_of(call.x), width = columns_of(call.out);
  if (rows == 0 || width == 0) return;
  prefer_huge_pages(call.out.data, int64_t(rows) * width * size_of(call.out.dtype));
  // Reading a weight costs as much as several rows do.
  const double work = (rows + 8.0) * depth * width * (call.is_gated ? 2 : 1);
  const int threads = threads_for(work, call.threads);
  // Each job prepares its rows by itself, so the features are cut only to keep the threads level.
  constexpr int kRowUnit = kBlockVectors * kLanes, kColumnUnit = 16;
  const int most_rows =
      clamp((1 << 19) / greater(depth, 1) / kRowUnit * kRowUnit, kRowUnit, kMostRows);
  int64_t blocks = rows <= kFewRows ? 1 : ceil_div(rows, most_rows);
  if (blocks > threads)
    blocks =
        lesser<int64_t>(ceil_div<int64_t>(blocks, threads) * threads, ceil_div(rows, kRowUnit));
  const int64_t parts =
      clamp<int64_t>(ceil_div<int64_t>(threads, blocks), 1, ceil_div(width, kColumnUnit));
  const Word word = word_for(call);
  parallel_for(threads, blocks * parts, [&](int64_t job, int) {
    keep_denormals();
    const Range own_rows = share_of(rows, job / parts, blocks, kRowUnit);
    const Range columns = share_of(width, job % parts, parts, kColumnUnit);
    if (word == Word::kFloat) run_if_built<Word::kFloat>(call, own_rows, columns);
    if (word == Word::kInt16) run_if_built<Word::kInt16>(call, own_rows, columns);
    if (word == Word::kInt16WithoutVnni)
      run_if_built<Word::kInt16WithoutVnni>(call, own_rows, columns);
  });
  if (call.norm_after.is_present) normalise_output(call);
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
