// What happens to a warp's scores between the first product and softmax, and dropout after it.
//
// A "place" says where the scores lie. For row slot r and column slot c it gives head(r),
// query(r, c) and key(r, c), and visible(sequence, r) is the range that column(c) must lie in.
#pragma once

#include "common/dropout.h"
#include "common/sequence.h"
#include "cuda/tiles/fragments.cuh"

namespace fastattn::gpu {

// What the options need of one head of one sequence.
struct Head {
  int b, h;
  float slope;
  DropoutKeys dropout;
};

FASTATTN_DEVICE Head read_head(const Problem& p, int b, int h) {
  Head head{b, h, 0.f, {}};
  if (p.alibi_slopes) head.slope = load_global(p.alibi_slopes.at<float>(b, h, 0));
  if (p.seed) head.dropout = dropout_keys(load_global(p.seed), b, h);
  return head;
}

// Queries by keys, or with kKeysInRows the transpose, from the warp's first row and column on.
template <bool kKeysInRows>
struct TilePlace {
  Head owner;
  int first_row, first_column;

  FASTATTN_DEVICE int row(int r) const { return first_row + lane_row() + slot_row(r); }
  FASTATTN_DEVICE int column(int c) const { return first_column + lane_column() + slot_column(c); }
  FASTATTN_DEVICE const Head& head(int) const { return owner; }
  FASTATTN_DEVICE int query(int r, int c) const { return kKeysInRows ? column(c) : row(r); }
  FASTATTN_DEVICE int key(int r, int c) const { return kKeysInRows ? row(r) : column(c); }
  FASTATTN_DEVICE Range visible(const Sequence& s, int r) const {
    const int index = opaque(row(0)) + slot_row(r);  // few tiles ask
    return kKeysInRows ? s.queries_seeing_any(index, index + 1)
                       : s.keys_seen_by_any(index, index + 1);
  }
};

// Hides by window, causality and lengths. It comes last, and so also clears scores out of range.
template <int kM, int kN, class Place>
FASTATTN_DEVICE void hide_by_position(float (&scores)[kM][kN][4], const Sequence& s,
                                      const Place& place) {
  FASTATTN_UNROLL
  for (int r = 0; r < 2 * kM; ++r) {
    const Range visible = place.visible(s, r);
    const unsigned first = place.column(0) - visible.begin, count = visible.end - visible.begin;
    FASTATTN_UNROLL
    for (int c = 0; c < 2 * kN; ++c) {
      if (first + slot_column(c) >= count) slot(scores, r, c) = -kInfinity;
    }
  }
}

// Calls use(score, entry) with each score's entry of a mask or bias. A score out of range gets a
// neighbour's, which spares a branch.
template <class Entry, int kM, int kN, class Place, class Use>
FASTATTN_DEVICE void with_entries(float (&scores)[kM][kN][4], const Problem& p, const View& table,
                                  const Place& place, Use use) {
  for_each(scores, [&](float& score, int r, int c) {
    const uint32_t i = lesser(place.query(r, c), p.max_q - 1);
    const uint32_t j = lesser(place.key(r, c), p.max_k - 1);
    use(score, load_global(table.at<Entry>(place.head(r).b, place.head(r).h, i, j)));
  });
}

FASTATTN_DEVICE float widen_as(DType dtype, Element bits) {
  return dtype == DType::kFloat16 ? widen<Half>(bits) : widen<BFloat16>(bits);
}

// The first two steps, scale and softcap. With a softcap, note(derivative, r, c) hears each slope.
template <int kM, int kN, class Note>
FASTATTN_DEVICE void scale_and_cap(float (&scores)[kM][kN][4], float scale, float softcap,
                                   Note note) {
  for_each(scores, [&](float& score, int, int) { score = rounded_product(score, scale); });
  if (softcap == 0) return;
  const float inverse = 1 / softcap;
  for_each(scores, [&](float& score, int r, int c) {
    const float capped = tanhf(score * inverse);
    note(1 - capped * capped, r, c);
    score = rounded_product(capped, softcap);
  });
}

// Whether a tile's part of the mask and of the bias can change a score.
struct Reads {
  bool mask, bias;
};

// The three biases, then the mask.
template <int kM, int kN, class Place>
FASTATTN_DEVICE void bias_and_mask(float (&scores)[kM][kN][4], const Problem& p, const Sequence& s,
                                   const Place& place, Reads reads) {
  const auto distance = [&](int r, int c) {
    return place.key(r, c) - place.query(r, c) - s.offset;
  };
  if (reads.bias && p.bias.dtype == DType::kFloat32) {
    with_entries<float>(scores, p, p.bias, place, [](float& score, float bias) { score += bias; });
  } else if (reads.bias) {
    with_entries<Element>(scores, p, p.bias, place, [&](float& score, Element bias) {
      score += widen_as(p.bias.dtype, bias);
    });
  }
  if (p.alibi_slopes) {
    for_each(scores, [&](float& score, int r, int c) {
      score = fmaf(-place.head(r).slope, fabsf(float(distance(r, c))), score);
    });
  }
  if (p.relative_bias) {
    const int radius = p.relative_radius();
    for_each(scores, [&](float& score, int r, int c) {
      const float* centre = p.relative_bias.at<float>(0, place.head(r).h, 0) + radius;
      score += load_global(centre + clamp(distance(r, c), -radius, radius));
    });
  }
  if (reads.mask) {
    with_entries<uint8_t>(scores, p, p.mask, place, [](float& score, uint8_t visible) {
      if (!visible) score = -kInfinity;
    });
  }
}

template <class Place>
FASTATTN_DEVICE bool survives_dropout(const Problem& p, const Place& place, int r, int c) {
  const DropoutKeys& keys = place.head(r).dropout;
  return dropout_keeps(keys.row(place.query(r, c) + p.dropout_q_origin),
                       keys.column(place.key(r, c) + p.dropout_k_origin), p.dropout_threshold);
}

}  // namespace fastattn::gpu
