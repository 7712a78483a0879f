// What happens to a warp's scores between the first product and softmax, and dropout after it.
//
// A "place" says where the scores lie. For row slot r and column slot c it gives head(r),
// query(r, c) and key(r, c), and visible(sequence, r) is the range that column(c) must lie in.
// hide_by_mask(scores, problem) applies the mask to them.
#pragma once

#include "common/dropout.h"
#include "common/sequence.h"
#include "cuda/launch/arguments.h"
#include "cuda/tiles/fragments.cuh"

namespace fastattn::gpu {

// What the options need of one head of one sequence.
struct Head {
  int b, h;
  float slope;
  DropoutKeys dropout;
};

FASTATTN_DEVICE Head read_head(const Problem& p, int b, int h) {
  Head head{.b = b, .h = h};
  if (p.alibi_slopes) head.slope = load_global(p.alibi_slopes.at<float>(b, h, 0));
  if (p.seed) head.dropout = dropout_keys(load_global(p.seed), b, h);
  return head;
}

// The mask's bits for the cell of query i and key j.
FASTATTN_DEVICE const uint32_t* cell_words(const BlockMask& mask, int b, int h, unsigned i,
                                           unsigned j) {
  // ScanBuffers refuses more cells than 32 bits can count.
  uint32_t slot = mask.mask_cells.offset(b, h, i / kCellSide, j / kCellSide);
  if (mask.mask_slots) slot = load_global(mask.mask_slots + slot);
  return mask.mask_bits + uint64_t(slot) * kCellWords;
}

// Queries by keys, or with kKeysInRows the transpose, from the warp's first row and column on.
template <bool kKeysInRows>
struct TilePlace {
  const BlockMask& block_mask;
  Head owner;
  int first_row, first_column;

  FASTATTN_DEVICE int row(int r) const { return first_row + lane_row() + slot_row(r); }
  FASTATTN_DEVICE int column(int c) const { return first_column + lane_column() + slot_column(c); }
  FASTATTN_DEVICE const Head& head(int) const { return owner; }
  FASTATTN_DEVICE int query(int r, int c) const { return kKeysInRows ? column(c) : row(r); }
  FASTATTN_DEVICE int key(int r, int c) const { return kKeysInRows ? row(r) : column(c); }
  FASTATTN_DEVICE Range visible(const Sequence& s, int r) const {
    const int index = row(r);
    return kKeysInRows ? s.queries_seeing_any(index, index + 1)
                       : s.keys_seen_by_any(index, index + 1);
  }

  // The same place, for work that few tiles need. None of that is then hoisted out of the main
  // loop, where it would hold registers.
  FASTATTN_DEVICE TilePlace unhoisted() const {
    Head head = owner;
    head.b = opaque(head.b), head.h = opaque(head.h);
    return {block_mask, head, opaque(first_row), first_column};
  }

  // Applies the mask from the bits that the scan packed. A warp's scores lie within one cell.
  template <int kM, int kN>
  FASTATTN_DEVICE void hide_by_mask(float (&scores)[kM][kN][4], const Problem&) const {
    const unsigned i = kKeysInRows ? first_column : first_row;
    const unsigned j = kKeysInRows ? first_row : first_column;
    const uint32_t* words =
        cell_words(block_mask, owner.b, owner.h, i, j) + mask_word(i % kCellSide, j % kCellSide);
    FASTATTN_UNROLL
    for (int r = 0; r < 2 * kM; ++r) {
      FASTATTN_UNROLL
      for (int c = 0; c < 2 * kN; ++c) {
        uint32_t visible;
        if constexpr (kKeysInRows) {
          // One load gives the words of all four of this thread's queries in a group of 16.
          const uint32_t* group = words + mask_word(lane_column(), 0) + mask_word(c / 4 * 16, 0);
          const Chunk four = load_global(reinterpret_cast<const Chunk*>(group));
          visible = four.pairs[mask_word(slot_column(c % 4), 0)] &
                    1u << (j % 32 + lane_row() + slot_row(r));
        } else {
          const uint32_t* group =
              words + mask_word(lane_row(), 0) + mask_word(r / 2 * 16, slot_column(c));
          const uint32_t word = load_global(reinterpret_cast<const uint64_t*>(group)) >> r % 2 * 32;
          visible = word >> (j % 32 + lane_column()) & 1u << slot_column(c) % 32;
        }
        if (!visible) slot(scores, r, c) = -kInfinity;
      }
    }
  }
};

// Hides by window, causality and lengths.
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

// A score's offset in a mask or bias. One out of range gets a neighbour's, which spares a branch.
template <class Place>
FASTATTN_DEVICE int64_t entry_offset(const Problem& p, const View& table, const Place& place, int r,
                                     int c) {
  const unsigned i = lesser(place.query(r, c), p.max_q - 1),
                 j = lesser(place.key(r, c), p.max_k - 1);
  return table.offset(place.head(r).b, place.head(r).h, i, j);
}

FASTATTN_DEVICE float widen_as(DType dtype, Element bits) {
  return dtype == DType::kFloat16 ? widen<Half>(bits) : widen<BFloat16>(bits);
}

FASTATTN_DEVICE float load_bias(const View& bias, int64_t offset) {
  if (bias.dtype == DType::kFloat32) return load_global(static_cast<float*>(bias.data) + offset);
  return widen_as(bias.dtype, load_global(static_cast<Element*>(bias.data) + offset));
}

// The first two steps, scale and softcap. With a softcap, it calls note(derivative, r, c).
template <int kM, int kN, class Note>
FASTATTN_DEVICE void scale_and_cap(float (&scores)[kM][kN][4], float scale, float softcap,
                                   Note note) {
  for_each(scores, [&](float& score, int, int) { score = rounded_product(score, scale); });
  if (softcap == 0) return;
  const float inverse = 1 / softcap;
  for_each(scores, [&](float& score, int r, int c) {
    const float ratio = score * inverse, capped = tanhf(ratio);
    note(1 - capped * capped, r, c);
    // Here tanh is the identity to within rounding. Under a huge cap the ratio, and even the
    // inverse, are denormal, and have lost bits that the score still has.
    score = fabsf(ratio) < 0x1p-13f ? score : rounded_product(capped, softcap);
  });
}

// Which of these can change a score of a tile, and so must be applied to it.
struct Checks {
  bool position, mask, bias;
};

// Adds a bias that is contiguous along the keys, for which a thread needs one address a query.
template <class Entry, int kM, int kN, class Place, class Widen>
FASTATTN_DEVICE void add_contiguous_bias(float (&scores)[kM][kN][4], const Problem& p,
                                         const Place& place, Widen widen_entry) {
  const Entry* heads[2 * kM];
  FASTATTN_UNROLL
  for (int r = 0; r < 2 * kM; ++r) heads[r] = p.bias.at<Entry>(place.head(r).b, place.head(r).h, 0);
  for_each(scores, [&](float& score, int r, int c) {
    const unsigned i = lesser(place.query(r, c), p.max_q - 1),
                   j = lesser(place.key(r, c), p.max_k - 1);
    score += widen_entry(load_global(separate(heads[r] + i * p.bias.stride[2]) + j));
  });
}

// Adds a bias with any strides. That is rare, so a loop keeps the code small and spares registers.
template <int kM, int kN, class Place>
FASTATTN_DEVICE void add_strided_bias(float (&scores)[kM][kN][4], const Problem& p,
                                      const Place& place) {
  FASTATTN_NO_UNROLL
  for (int column = 0; column < 2 * kN; ++column) {
    float entries[2 * kM];
    FASTATTN_UNROLL
    for (int r = 0; r < 2 * kM; ++r) {
      entries[r] = load_bias(p.bias, entry_offset(p, p.bias, place, r, column));
    }
    for_each(scores, [&](float& score, int r, int c) { score += c == column ? entries[r] : 0.f; });
  }
}

template <int kM, int kN, class Place>
FASTATTN_DEVICE void add_bias(float (&scores)[kM][kN][4], const Problem& p, const Place& place) {
  if (p.bias.stride[3] != 1) {
    add_strided_bias(scores, p, place);
  } else if (p.bias.dtype == DType::kFloat32) {
    add_contiguous_bias<float>(scores, p, place, [](float x) { return x; });
  } else if (p.bias.dtype == DType::kFloat16) {
    add_contiguous_bias<Element>(scores, p, place, [](Element x) { return widen<Half>(x); });
  } else {
    add_contiguous_bias<Element>(scores, p, place, [](Element x) { return widen<BFloat16>(x); });
  }
}

// ALiBi and the relative bias.
template <int kM, int kN, class Place>
FASTATTN_DEVICE void add_position_biases(float (&scores)[kM][kN][4], const Problem& p,
                                         const Sequence& s, const Place& place) {
  const auto distance = [&](int r, int c) {
    return place.key(r, c) - place.query(r, c) - s.offset;
  };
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
}

// Adds the biases, then hides scores. Hiding comes last, and so also clears scores out of range.
template <bool kGeneral, int kM, int kN, class Place>
FASTATTN_DEVICE void bias_and_hide(float (&scores)[kM][kN][4], const Problem& p, const Sequence& s,
                                   const Place& place, Checks checks) {
  if (checks.bias) add_bias(scores, p, place.unhoisted());
  if constexpr (kGeneral) add_position_biases(scores, p, s, place);
  if (checks.mask) place.unhoisted().hide_by_mask(scores, p);
  if (checks.position) hide_by_position(scores, s, place.unhoisted());
}

template <class Place>
FASTATTN_DEVICE bool survives_dropout(const Problem& p, const Place& place, int r, int c) {
  const DropoutKeys& keys = place.head(r).dropout;
  return dropout_keeps(keys.row(place.query(r, c) + p.dropout_q_origin),
                       keys.column(place.key(r, c) + p.dropout_k_origin), p.dropout_threshold);
}

}  // namespace fastattn::gpu
