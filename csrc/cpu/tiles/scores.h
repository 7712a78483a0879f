// What happens to a tile of scores on its way to softmax, and dropout after it.
#pragma once

#include "common/dropout.h"
#include "cpu/tiles/score_function.h"
#include "cpu/tiles/visibility.h"

namespace fastattn::cpu::FASTATTN_UNIT {

FASTATTN_NOINLINE void add(const ScoreTile& tile, const Real* values, int pitch) {
  tile.update([=](Vec x, int line, int lane) { return x + load(values + line * pitch + lane); });
}

FASTATTN_NOINLINE void hide_where_zero(const ScoreTile& tile, const Real* flags, int pitch) {
  tile.update([=](Vec x, int line, int lane) {
    return where_less(zero(), load(flags + line * pitch + lane), x, splat(-kInfinity));
  });
}

FASTATTN_NOINLINE void hide_by_block_mask(const Problem& p, const ScoreTile& tile) {
  const int queries = length(tile.queries), first = tile.keys.begin, pitch = tile.pitch();
  for (int key = first / 32 * 32; key < tile.keys.end; key += 32) {
    uint32_t words[kQueryTile] = {};
    for (int i = 0; i < queries; ++i) {
      words[i] = p.mask_word(tile.b, tile.h, tile.queries.begin + i, key);
    }
    for (int j = greater(key, first); j < lesser(key + 32, tile.keys.end); ++j) {
      const uint32_t bit = 1u << j % 32;
      if (tile.keys_on_lanes) {
        for (int i = 0; i < queries; ++i) {
          if (!(words[i] & bit)) tile.scores[i * pitch + j - first] = -kInfinity;
        }
        continue;
      }
      // Multiplying moves the key's bit to the top.
      const Bits shift = splat_bits(1u << (31 - j % 32)), top = splat_bits(1u << 31);
      Real* scores = tile.scores + (j - first) * pitch;
      for (int i = 0; i < queries; i += kLanes) {
        const Vec flags = where_at_least(load_bits(words + i) * shift, top, splat(1));
        store(scores + i, where_less(zero(), flags, load(scores + i), splat(-kInfinity)));
      }
    }
  }
}

inline void soft_cap(const ScoreTile& tile, Real cap, Real* slopes) {
  const int pitch = tile.pitch();
  tile.update([=](Vec x, int line, int lane) {
    const Vec ratio = x / splat(cap), t = tanh(ratio);
    if (slopes) store(slopes + line * pitch + lane, fma(zero() - t, t, splat(1)));
    // Here tanh is the identity to within rounding, and the ratio may have underflowed.
    return where_less(abs(ratio), splat(kIsFloat ? 0x1p-13 : 0x1p-28), x, t * splat(cap));
  });
}

// Queues the parts of the mask and the bias that `make_logits` will read.
inline void look_ahead(Lookahead& ahead, const Problem& p, const ScoreTile& tile,
                       const Span& span) {
  const auto add = [&](const View& view) {
    if (view.size[2] > 1) ahead.add(part_of(view, tile.b, tile.h, tile.queries, tile.keys));
  };
  if (span.masked && p.mask) add(p.mask);
  if (span.biased) add(p.bias);
}

// Whether `make_logits` changes scores that no mask, bias or window touches.
inline bool has_score_options(const Problem& p) {
  return p.score_program || p.softcap != 0 || p.alibi_slopes || p.relative_bias;
}

// Turns scaled products into logits, in the formula's own order: under a huge bias the order
// decides the rounding. `room` holds a tile. `kept`, if given, takes what a backward pass needs:
// the soft cap's derivatives, or the products that a score function was given.
FASTATTN_NOINLINE void make_logits(const Batch& batch, const ScoreTile& tile, const Span& span,
                                   Real* room, Real* kept = nullptr) {
  const Problem& p = batch.p;
  const Sequence& s = batch[tile.b];
  const auto load_part = [&](const View& view) {
    const Matrix part = part_of(view, tile.b, tile.h, tile.queries, tile.keys);
    load_matrix(tile.keys_on_lanes ? part : part.transposed(), room, tile.pitch());
    return room;
  };
  Diagonals diagonals(tile, s);

  const uint8_t* faults = nullptr;
  uint8_t fault_room[kTileSize];
  if (p.score_program) faults = apply_score_function(batch, tile, kept, fault_room);
  if (p.softcap != 0) soft_cap(tile, Real(p.softcap), kept);
  if (span.biased) add(tile, load_part(p.bias), tile.pitch());
  if (p.alibi_slopes) {
    const Real slope = *p.alibi_slopes.at<Real>(tile.b, tile.h, 0);
    add(tile, diagonals.set([=](int d) { return -slope * Real(greater(d, -d)); }), -1);
  }
  if (p.relative_bias) {
    const int radius = p.relative_radius();
    const Real* centre = p.relative_bias.at<Real>(0, tile.h, 0) + radius;
    add(tile, diagonals.set([=](int d) { return centre[clamp(d, -radius, radius)]; }), -1);
  }
  if (span.masked && p.mask) hide_where_zero(tile, load_part(p.mask), tile.pitch());
  if (span.masked && p.mask_cells) hide_by_block_mask(p, tile);
  const Range seen = s.keys_seen_by_all(tile.queries.begin, tile.queries.end);
  if (tile.keys.begin < seen.begin || tile.keys.end > seen.end) {
    const int left = s.left, right = s.right;
    hide_where_zero(tile, diagonals.set([=](int d) { return Real((-left <= d) & (d <= right)); }),
                    -1);
  }
  if (faults) refuse_visible_faults(tile, faults);
}

// `dropout_keeps` on the vectors of one tile.
class Dropout {
 public:
  Dropout(const Problem& p, const ScoreTile& tile) : threshold_(2 * p.dropout_threshold) {
    if (!p.seed) return;
    const DropoutKeys head = dropout_keys(*p.seed, tile.b, tile.h);
    uint32_t* rows = tile.keys_on_lanes ? line_keys_ : lane_keys_;
    uint32_t* columns = tile.keys_on_lanes ? lane_keys_ : line_keys_;
    const uint32_t row = p.dropout_q_origin + tile.queries.begin;
    const uint32_t column = p.dropout_k_origin + tile.keys.begin;
    const int queries = whole_vectors(length(tile.queries));
    const int keys = whole_vectors(length(tile.keys));
    for (int i = 0; i < queries; ++i) rows[i] = head.row(row + i);
    for (int j = 0; j < keys; ++j) columns[j] = head.column(column + j);
  }

  // x where it survives, and 0 elsewhere.
  FASTATTN_INLINE Vec kept(Vec x, int line, int lane) const {
    const Bits key = splat_bits(line_keys_[line]) ^ load_bits(lane_keys_ + lane);
    const Bits bits = key * splat_bits(kMixFirst);
    return where_at_least((bits ^ high_half(bits)) * splat_bits(kMixSecond), splat_bits(threshold_),
                          x);
  }

 private:
  uint32_t threshold_;
  uint32_t line_keys_[kKeyTile], lane_keys_[kKeyTile];
};

// Zeroes the weights that dropout drops. The survivors are scaled up later, with the output.
FASTATTN_NOINLINE void drop(const Problem& p, const ScoreTile& tile) {
  const Dropout dropout(p, tile);
  tile.update([&](Vec x, int line, int lane) { return dropout.kept(x, line, lane); });
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
