// From a tile's two products to its weights and the gradient of its scores, in either orientation.
#pragma once

#include "cuda/scores/scores.cuh"
#include "cuda/scores/softmax.cuh"

namespace fastattn::gpu {

template <bool kGeneral, int kM, int kN>
struct ScoreGradients {
  float weights[kM][kN][4] = {};    // q k^T, until `compute` makes it the weights that survive
  float gradients[kM][kN][4] = {};  // d_out v^T, until it becomes the gradient of the final scores
  float cap_slopes[kM][kN][4];

  // terms_of(r, c) gives the RowTerms of a slot's query. The weights lack dropout's factor.
  template <class Place, class Terms>
  FASTATTN_DEVICE void compute(const Problem& p, const Sequence& s, const Place& place, Reads reads,
                               bool covered, Terms terms_of) {
    if (kGeneral) for_each(cap_slopes, [](float& slope, int, int) { slope = 1; });
    scale_and_cap(weights, p.scale, kGeneral ? float(p.softcap) : 0.f,
                  [&](float slope, int r, int c) { slot(cap_slopes, r, c) = slope; });
    if constexpr (kGeneral) bias_and_mask(weights, p, s, place, reads);
    if (!covered) hide_by_position(weights, s, place);

    static_assert(!kGeneral || kM * kN * 4 <= 32);
    const auto bit = [](int r, int c) { return 1u << (c * 2 * kM + r) % 32; };
    uint32_t dropped = 0;
    if (kGeneral && p.seed) {
      const float keep_scale = p.keep_scale;
      for_each(gradients, [&](float& gradient, int r, int c) {
        const bool kept = survives_dropout(p, place, r, c);
        gradient = kept ? gradient * keep_scale : 0.f;
        dropped |= kept ? 0 : bit(r, c);
      });
    }
    for_each(weights, [&](float& score, int r, int c) {
      const RowTerms terms = terms_of(r, c);
      const float weight = terms.weight(score);
      slot(gradients, r, c) = weight * (slot(gradients, r, c) - terms.delta);
      score = dropped & bit(r, c) ? 0.f : weight;
    });
  }

  // The biases come after the softcap and q k^T before it.
  FASTATTN_DEVICE void pass_softcap() {
    if (!kGeneral) return;
    for_each(gradients, [&](float& gradient, int r, int c) { gradient *= slot(cap_slopes, r, c); });
  }
};

// A row of a gradient as it is stored: zero in padding, and NaN if the sequence is not valid.
FASTATTN_DEVICE float finish_gradient(float sum, float factor, bool is_padding, const Sequence& s) {
  return !s.valid ? kNaN : is_padding ? 0.f : sum * factor;
}

}  // namespace fastattn::gpu
