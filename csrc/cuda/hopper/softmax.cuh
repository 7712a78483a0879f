// Online softmax over unscaled products, at one fused multiply-add and one exp2 a score.
#pragma once

#include "cuda/hopper/fragment.cuh"

namespace fastattn::gpu::hopper {

// With c = scale * log2(e) > 0, a weight is exp2(product * c - fl(max * c)). Rounding max * c leaves
// a residue in every exponent of the row, which is harmless while it is small and accounted for.
struct OnlineSoftmax {
  static constexpr float kLargestFusedOffset = 1 << 20;

  float max[2] = {-INFINITY, -INFINITY}, residue[2] = {}, sum[2] = {};

  // Turns products into weights, and gives the factors for what was summed before.
  template <int kBlocks>
  __device__ __forceinline__ void update(float (&s)[kBlocks][4], float c, float (&rescale)[2]) {
    float base[2], offset[2], earlier[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float even = max[r], odd = s[0][2 * r + 1];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        even = fmaxf(even, s[i][2 * r]);
        odd = fmaxf(odd, s[i][2 * r + 1]);
      }
      const float found = quad_max(fmaxf(even, odd));
      base[r] = found == -INFINITY ? 0 : found;
      earlier[r] = (max[r] - base[r]) * c - residue[r];
      max[r] = found;
      offset[r] = __fmul_rn(base[r], c);
    }
    if (__any_sync(~0u, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kLargestFusedOffset)) {
#pragma unroll
      for (int i = 0; i < kBlocks * 4; ++i) s[i / 4][i % 4] -= base[i % 4 / 2];
      base[0] = base[1] = offset[0] = offset[1] = 0;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      residue[r] = fmaf(base[r], c, -offset[r]);
      rescale[r] = fast_exp2(earlier[r] + residue[r]);
      sum[r] *= rescale[r];
    }
#pragma unroll
    for (int i = 0; i < kBlocks * 4; ++i) {
      float& value = s[i / 4][i % 4];
      value = fast_exp2(fmaf(value, c, -offset[i % 4 / 2]));
      sum[i % 4 / 2] += value;
    }
  }

  struct Row {
    float factor, max, log_sum;  // what normalises the output, and the row's stats
  };

  __device__ __forceinline__ Row finish(int r, bool is_padding, float scale, float sink) const {
    float total = sum_over_lanes<4>(sum[r]);
    if (is_padding || total == 0) return {0, sink, 0};
    const float own_max = __fmul_rn(max[r], scale), row_max = fmaxf(own_max, sink);
    const float share = fast_exp2((own_max - row_max) * kLog2e - residue[r]);
    total = total * share + fast_exp2((sink - row_max) * kLog2e);
    return {__fdividef(share, total), row_max, __logf(total)};
  }
};

}  // namespace fastattn::gpu::hopper
