// The forward pass for few queries, where the time goes into reading K and V.
//
// The heads of a group share one pass over them, in place and in their own dtype. Each key is
// reached through a pointer, so pages cost nothing. Scores have the keys along the lanes.
#pragma once

#include "cpu/output.h"
#include "cpu/scores.h"

namespace fastattn::cpu::FASTATTN_UNIT {

constexpr int kFewQueries = greater(kLanes * 3 / 4, 3);
constexpr int kMostDecodeRows = 64;
// Keys are prefetched this far ahead, and taken this many at a time.
constexpr int kAhead = 16;
constexpr int kAccumulators = 4 * kBlockVectors;

// The scaled products of kRows queries with kLanes keys.
template <class T, int kRows>
FASTATTN_NOINLINE void score_keys(const Real* queries, int pitch, int width,
                                  const void* const* keys, bool look_ahead, Real scale,
                                  Real* scores) {
  constexpr int kKeys = lesser(lesser(kAccumulators / kRows, 4), kLanes);
  Vec partial[kRows][kLanes];
  for (int first = 0; first < kLanes; first += kKeys) {
    Vec sums[kRows][kKeys];
    const T* rows[kKeys];
    FASTATTN_UNROLL
    for (int j = 0; j < kKeys; ++j) {
      rows[j] = static_cast<const T*>(keys[first + j]);
      FASTATTN_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][j] = zero();
    }
    for (int d = 0; d < width; d += kLanes) {
      if (look_ahead && d * sizeof(T) % kCacheLine == 0) {
        FASTATTN_UNROLL
        for (int j = 0; j < kKeys; ++j)
          prefetch(static_cast<const T*>(keys[first + j + kAhead]) + d);
      }
      FASTATTN_UNROLL
      for (int j = 0; j < kKeys; ++j) {
        const Vec key = load(rows[j] + d);
        FASTATTN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          sums[r][j] = fma(load(queries + r * pitch + d), key, sums[r][j]);
        }
      }
    }
    FASTATTN_UNROLL
    for (int i = 0; i < kRows * kKeys; ++i) {
      partial[i / kKeys][first + i % kKeys] = sums[i / kKeys][i % kKeys];
    }
  }
  for (int r = 0; r < kRows; ++r)
    store(scores + r * kKeyPitch, sum_each(partial[r]) * splat(scale));
}

// Adds kRows weighted sums of `count` values to `out`, for kVectors from `column` on.
template <class T, int kRows, int kVectors>
FASTATTN_NOINLINE void weigh_values(const Real* weights, const void* const* values, int count,
                                    int column, bool look_ahead, Real* out, int pitch) {
  Vec sums[kRows][kVectors];
  FASTATTN_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i / kVectors][i % kVectors] = load(out + i / kVectors * pitch + i % kVectors * kLanes);
  }
  for (int j = 0; j < count; ++j) {
    const T* row = static_cast<const T*>(values[j]) + column;
    FASTATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (look_ahead && v * kLanes * sizeof(T) % kCacheLine == 0) {
        prefetch(static_cast<const T*>(values[j + kAhead]) + column + v * kLanes);
      }
      const Vec value = load(row + v * kLanes);
      FASTATTN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        sums[r][v] = fma(splat(weights[r * kKeyPitch + j]), value, sums[r][v]);
      }
    }
  }
  FASTATTN_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    store(out + i / kVectors * pitch + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
  }
}

class Decoder {
 public:
  Decoder(const Batch& batch, const Visibility& visibility, const Output& output,
          const QueryBlock& block)
      : batch_(batch),
        p_(batch.p),
        visibility_(visibility),
        output_(output),
        block_(block),
        length_(batch[block.b].q_length),
        rows_(block.tiles * length_),
        query_pitch_(pitch_for(p_.head_dim)),
        queries_(scratch(rows_ * query_pitch_)),
        scores_(scratch(rows_ * kKeyPitch)),
        weighed_(scratch(rows_ * output.pitch)),
        totals_(scratch(rows_ * output.pitch)),
        room_(
            scratch(kKeyTile * pitch_for(greater(greater(p_.head_dim, p_.value_dim), kKeyTile)))) {}

  void run() {
    for (int t = 0; t < block_.tiles; ++t) {
      tiles_[t] = batch_.query_tile(block_.b, block_.kv_head, block_.first_tile + t);
      load_matrix(batch_.queries(p_.q, tiles_[t]), queries_ + t * length_ * query_pitch_,
                  query_pitch_);
    }
    fill(max_, rows_, -kInfinity);
    fill(sum_, rows_, Real(0));
    fill(totals_, rows_ * output_.pitch, Real(0));
    const Range key_tiles = block_.own_share(visibility_.key_tiles(tiles_[0]));
    for (int key_tile = key_tiles.begin; key_tile < key_tiles.end; ++key_tile) step(key_tile);
    for (int t = 0; t < block_.tiles; ++t) {
      const int row = t * length_;
      output_.write(tiles_[t], block_.part,
                    {max_ + row, sum_ + row, totals_ + row * output_.pitch});
    }
  }

 private:
  void step(int key_tile) {
    Span spans[kMostDecodeRows];
    Range keys{0, 0};
    for (int t = 0; t < block_.tiles; ++t) {
      spans[t] = visibility_.span(tiles_[t], key_tile, true);
      keys = hull(keys, spans[t].keys);
    }
    if (keys.empty()) return;
    score(keys);
    for (int t = 0; t < block_.tiles; ++t) {
      const ScoreTile tile{block_.b, tiles_[t].h, tiles_[t].rows,
                           keys,     true,        scores_ + t * length_ * kKeyPitch};
      // The scan says nothing of the keys that only other heads see.
      if (length(spans[t].keys) < length(keys)) spans[t] = {keys, bool(p_.mask), bool(p_.bias)};
      make_logits(batch_, tile, spans[t], room_);
      for (int i = 0; i < length_; ++i) softmax_step(t * length_ + i, length(keys));
      if (p_.seed) drop(p_, tile);
    }
    weigh(keys);
  }

  void score(Range keys) {
    with_float_type(point_to(p_.k, keys), [&](auto t) {
      for (int j = 0; j < length(keys); j += kLanes) {
        in_pieces<4>(rows_, [&](auto rows, int row) {
          score_keys<decltype(t), decltype(rows)::value>(
              queries_ + row * query_pitch_, query_pitch_, p_.head_dim, pointers_ + j, row == 0,
              Real(p_.scale), scores_ + row * kKeyPitch + j);
        });
      }
    });
  }

  void softmax_step(int row, int keys) {
    Real* scores = scores_ + row * kKeyPitch;
    fill(scores + keys, whole_vectors(keys) - keys, -kInfinity);
    Vec largest = splat(max_[row]), sum = zero();
    for (int j = 0; j < keys; j += kLanes) largest = max(load(scores + j), largest);
    const Real new_max = largest_lane(largest);
    const Vec top = finite_max(splat(new_max));
    for (int j = 0; j < keys; j += kLanes) {
      const Vec weight = exp(load(scores + j) - top);
      store(scores + j, weight);
      sum = sum + weight;
    }
    shrink_[row] = new_max == max_[row] ? 1 : share(max_[row], new_max);
    sum_[row] = sum_[row] * shrink_[row] + sum_of_lanes(sum);
    max_[row] = new_max;
  }

  // Each tile is summed by itself first, which keeps the rounding small over a long cache.
  void weigh(Range keys) {
    const int pitch = output_.pitch, vectors = ceil_div(p_.value_dim, kLanes);
    fill(weighed_, rows_ * pitch, Real(0));
    with_float_type(point_to(p_.v, keys), [&](auto t) {
      for (int j = 0; j < length(keys); j += kAhead) {
        const int count = lesser(kAhead, length(keys) - j);
        in_pieces<4>(rows_, [&](auto rows, int row) {
          using Rows = decltype(rows);
          in_pieces<lesser(kAccumulators / Rows::value, 8)>(vectors, [&](auto size, int vector) {
            weigh_values<decltype(t), Rows::value, decltype(size)::value>(
                scores_ + row * kKeyPitch + j, pointers_ + j, count, vector * kLanes, row == 0,
                weighed_ + row * pitch + vector * kLanes, pitch);
          });
        });
      }
    });
    for (int row = 0; row < rows_; ++row) {
      for (int at = row * pitch; at < row * pitch + p_.value_dim; at += kLanes) {
        store(totals_ + at, fma(load(totals_ + at), splat(shrink_[row]), load(weighed_ + at)));
      }
    }
  }

  // Sets `pointers_` to the rows of k or v and those that follow, and gives their dtype.
  FASTATTN_NOINLINE DType point_to(const View& view, Range keys) {
    alignas(kCacheLine) static constexpr Real zeros[kMaxHeadDim] = {};
    const int width = int(view.size[3]);
    const bool in_place = view.stride[3] == 1 && width % kLanes == 0;
    if (in_place) {
      keys.end = lesser(keys.end + kAhead, batch_[block_.b].k_length);
      batch_.for_each_run(view, block_.b, block_.kv_head, keys, [&](const Matrix rows, int first) {
        for (int j = 0; j < rows.lines; ++j) pointers_[first + j] = rows.at(j);
      });
      batch_.for_each_hidden_key(block_.b, keys, [&](int j) { pointers_[j] = zeros; });
    } else {
      const int pitch = pitch_for(width);
      batch_.load_keys(view, block_.b, block_.kv_head, keys, false, room_, pitch);
      for (int j = 0; j < length(keys); ++j) pointers_[j] = room_ + j * pitch;
    }
    for (int j = length(keys); j < kKeyTile + kAhead; ++j) pointers_[j] = zeros;
    return in_place ? view.dtype : kRealDType;
  }

  const Batch& batch_;
  const Problem& p_;
  const Visibility& visibility_;
  const Output& output_;
  const QueryBlock& block_;
  const int length_, rows_, query_pitch_;
  Real *queries_, *scores_, *weighed_, *totals_, *room_;
  QueryTile tiles_[kMostDecodeRows];
  Real max_[kMostDecodeRows], sum_[kMostDecodeRows], shrink_[kMostDecodeRows];
  const void* pointers_[kKeyTile + kAhead];
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
