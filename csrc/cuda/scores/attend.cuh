// One warp's running attention over tiles of keys, which the forward and decode kernels share.
#pragma once

#include "cuda/scores/scores.cuh"
#include "cuda/scores/softmax.cuh"
#include "cuda/tiles/products.cuh"

namespace fastattn::gpu {

// For 16 kM queries and kKeys keys a step.
template <class V, int kM, int kKeys>
struct RunningAttention {
  using T = typename V::Type;
  OnlineSoftmax<kM> softmax;
  float out[kM][V::kDim / 8][4] = {};

  FASTATTN_DEVICE explicit RunningAttention(const Problem& p)
      : softmax(V::kGeneral ? 1.f : float(p.scale)) {}

  // `covered` says that position hides nothing in this tile.
  template <class Place>
  FASTATTN_DEVICE void step(const Problem& p, const Sequence& s, const Place& place, Reads reads,
                            bool covered, Tile<V::kDim> q, Tile<V::kDim> k, Tile<V::kDim> v) {
    float scores[kM][kKeys / 8][4] = {};
    add_dot_products<T>(scores, q, k);
    if constexpr (V::kGeneral) {
      scale_and_cap(scores, p.scale, p.softcap, [](float, int, int) {});
      bias_and_mask(scores, p, s, place, reads);
    }
    if (!covered) hide_by_position(scores, s, place);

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
    add_weighted_rows<T>(out, scores, v);
  }
};

}  // namespace fastattn::gpu
