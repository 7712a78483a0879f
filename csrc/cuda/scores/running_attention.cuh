// One warp's running attention over tiles of keys, which the forward and decode kernels share.
#pragma once

#include "cuda/scores/scores.cuh"
#include "cuda/scores/softmax.cuh"
#include "cuda/tiles/products.cuh"

namespace fastattn::gpu {

// The online softmax and output of 16 kM queries, which take kKeys keys a step.
template <class V, int kM, int kKeys>
struct RunningAttention {
  using T = typename V::Type;
  bool defers_scale;
  OnlineSoftmax<kM> softmax;
  float out[kM][V::kDim / 8][4] = {};

  // Where nothing is added to the scores, softmax applies the scale for free, after the maximum.
  // For that it must be positive, and far from underflow.
  FASTATTN_DEVICE explicit RunningAttention(const Problem& p)
      : defers_scale(!V::kGeneral && !p.bias && 1e-20 < p.scale && p.scale < 1e20),
        softmax(defers_scale ? float(p.scale) : 1.f) {}

  template <class Place>
  FASTATTN_DEVICE void step(const Problem& p, const Sequence& s, const Place& place, Checks checks,
                            Tile<V::kDim> q, Tile<V::kDim> k, Tile<V::kDim> v) {
    float scores[kM][kKeys / 8][4] = {};
    add_dot_products<T>(scores, q, k);
    if (!defers_scale) {
      scale_and_cap(scores, p.scale, V::kGeneral ? float(p.softcap) : 0.f, [](float, int, int) {});
    }
    bias_and_hide<V::kGeneral>(scores, p, s, place, checks);

    float shrink[2 * kM];
    softmax.weigh(scores, shrink);
    bool grew = false;
    FASTATTN_UNROLL
    for (int r = 0; r < 2 * kM; ++r) grew |= shrink[r] != 1;
    // Along a long row the maximum seldom moves.
    if (ballot(grew)) for_each(out, [&](float& x, int r, int) { x *= shrink[r]; });

    if (V::kGeneral && p.seed) {
      for_each(scores, [&](float& weight, int r, int c) {
        if (!survives_dropout(p, place, r, c)) weight = 0;
      });
    }
    add_weighted_rows<T>(out, round_to<T>(scores), v);
  }
};

}  // namespace fastattn::gpu
