// Online softmax over a warp's rows, and the same weights again for the backward pass.
//
// The maximum is always subtracted before any factor is applied. A fused s * k - max * k would
// leave a residue that overflows for huge scores, and finfo.min * log2(e) is -inf.
#pragma once

#include "common/problem.h"
#include "cuda/tiles/fragments.cuh"

namespace fastattn::gpu {

// What to subtract from a row's scores. With nothing visible, -inf - -inf would be NaN.
FASTATTN_DEVICE float shift_for(float max) { return max == -kInfinity ? 0.f : max; }

FASTATTN_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2e); }

template <int kM>
struct OnlineSoftmax {
  float unit;  // a positive factor that is yet to be applied to the scores
  float max[2 * kM];
  float sum[2 * kM];  // of this thread's columns only

  FASTATTN_DEVICE explicit OnlineSoftmax(float unit) : unit(unit) {
    FASTATTN_UNROLL
    for (int r = 0; r < 2 * kM; ++r) max[r] = -kInfinity, sum[r] = 0;
  }

  // Turns scores into weights. Each row's earlier output must be multiplied by its `shrink`.
  template <int kN>
  FASTATTN_DEVICE void weigh(float (&scores)[kM][kN][4], float (&shrink)[2 * kM]) {
    const float to_exponent = unit * kLog2e;
    FASTATTN_UNROLL
    for (int r = 0; r < 2 * kM; ++r) {
      float top = max[r];
      FASTATTN_UNROLL
      for (int c = 0; c < 2 * kN; ++c) top = fmaxf(top, slot(scores, r, c));
      top = quad_max(top);
      const float shift = shift_for(top);
      shrink[r] = fast_exp2((max[r] - shift) * to_exponent);
      max[r] = top;
      sum[r] *= shrink[r];
      FASTATTN_UNROLL
      for (int c = 0; c < 2 * kN; ++c) {
        float& score = slot(scores, r, c);
        score = fast_exp2((score - shift) * to_exponent);
        sum[r] += score;
      }
    }
  }

  FASTATTN_DEVICE float row_max(int r) const { return rounded_product(max[r], unit); }
  FASTATTN_DEVICE float row_sum(int r) const { return sum_over_lanes<4>(sum[r]); }
};

// A finished row: its two stats, and the factor that normalises its output.
struct RowEnd {
  float max, log_sum, factor;

  // A row with nothing visible is zero even beside values that hold NaN.
  FASTATTN_DEVICE float normalise(float x) const { return factor == 0 ? 0.f : x * factor; }
};

// Adds the sink of head h. A sequence that is not `valid` gets NaN.
FASTATTN_DEVICE RowEnd finish_row(const Problem& p, int h, bool valid, float max, float sum) {
  if (!valid) return {kNaN, kNaN, kNaN};
  const float sink = p.sinks ? load_global(p.sinks.at<float>(0, h, 0)) : -kInfinity;
  const float top = fmaxf(max, sink), shift = shift_for(top);
  const float shrink = fast_exp(max - shift);
  const float total = sum * shrink + fast_exp(sink - shift);
  if (total == 0) return {-kInfinity, 0.f, 0.f};
  return {top, logf(total), float(p.keep_scale) * shrink / total};
}

// The place of a row of q in a contiguous tensor of shape q.shape[:3].
FASTATTN_DEVICE int64_t row_number(const Problem& p, int b, int h, int row) {
  return (int64_t(p.cu_seqlens_q ? 0 : b) * p.heads + h) * p.q.size[2] + row;
}

FASTATTN_INLINE int64_t row_count(const Problem& p) { return p.q.size[0] * p.heads * p.q.size[2]; }

FASTATTN_DEVICE void store_stats(const Problem& p, float* stats, int64_t row, const RowEnd& end) {
  store_global(stats + row, end.max);
  store_global(stats + row_count(p) + row, end.log_sum);
}

// What the backward pass needs of each query.
struct alignas(16) RowTerms {
  float shift;
  float log2_sum;
  float delta;  // sum(d_out * out) - d_lse
  float unused;

  FASTATTN_DEVICE float weight(float score) const {
    return fast_exp2(fmaf(score - shift, kLog2e, -log2_sum));
  }
};

}  // namespace fastattn::gpu
