// From a tile's two products to its weights and the gradient of its scores, in either orientation.
#pragma once

#include "cuda/scores/scores.cuh"
#include "cuda/scores/softmax.cuh"

namespace fastattn::gpu {

template <bool kGeneral, int kM, int kN>
struct ScoreGradients {
  float weights[kM][kN][4] = {};    // q k^T, until `compute` makes it the weights that survive
  float gradients[kM][kN][4] = {};  // d_out v^T, until it becomes the gradient of the scores

  // Turns the products into weights and gradients. terms_of(r, c) gives the RowTerms of a slot's
  // query. The weights lack dropout's factor, and the gradients the softcap's derivative: for that
  // it calls note_slope(derivative, r, c), which may multiply it into `gradients` at once.
  template <class Place, class Terms, class NoteSlope>
  FASTATTN_DEVICE void compute(const Problem& p, const Sequence& s, const Place& place,
                               Checks checks, Terms terms_of, NoteSlope note_slope) {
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
    // With no softcap, delta can wait until the other terms are loaded.
    if (kGeneral) for_each(gradients, [&](float& x, int r, int c) { x -= terms_of(r, c).delta; });

    scale_and_cap(weights, p.scale, kGeneral ? float(p.softcap) : 0.f, note_slope);
    bias_and_hide<kGeneral>(weights, p, s, place, checks);
    for_each(weights, [&](float& score, int r, int c) {
      const RowTerms terms = terms_of(r, c);
      const float weight = terms.weight(score);
      slot(gradients, r, c) = weight * (slot(gradients, r, c) - (kGeneral ? 0.f : terms.delta));
      score = dropped & bit(r, c) ? 0.f : weight;
    });
  }
};

// A row of a gradient as it is stored: zero in padding, and NaN if the sequence is not valid.
FASTATTN_DEVICE float finish_gradient(float sum, float factor, bool is_padding, const Sequence& s) {
  return !s.valid ? kNaN : is_padding ? 0.f : sum * factor;
}

}  // namespace fastattn::gpu
