// Products of few queries with K and V, which are read in place and in their own dtype.
//
// Each key is reached through a pointer, so pages cost nothing. Scores have the keys on the lanes.
#pragma once

#include "cpu/batch.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// More than this fill enough of a vector's lanes.
constexpr int kFewQueries = greater(kLanes * 3 / 4, 3);
// Keys are prefetched this far ahead, and values are taken this many at a time.
constexpr int kAhead = 16;
constexpr int kAccumulators = 4 * kBlockVectors;

inline bool has_few_queries(const Sequence& s) {
  return s.q_length > 0 && s.q_extent <= kFewQueries;
}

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

// Up to a tile of keys at a time.
class FewQueries {
 public:
  explicit FewQueries(const Batch& batch)
      : batch_(batch),
        p_(batch.p),
        room_(scratch(kKeyTile * pitch_for(greater(p_.head_dim, p_.value_dim)))) {}

  // The result for a query and a key does not depend on which others come with them.
  void score(int b, int kv_head, Range keys, const Real* queries, int count, Real* scores) {
    const int pitch = pitch_for(p_.head_dim);
    with_float_type(point_to(p_.k, b, kv_head, keys), [&](auto t) {
      for (int j = 0; j < length(keys); j += kLanes) {
        in_pieces<4>(count, [&](auto rows, int row) {
          score_keys<decltype(t), decltype(rows)::value>(queries + row * pitch, pitch, p_.head_dim,
                                                         pointers_ + j, row == 0, Real(p_.scale),
                                                         scores + row * kKeyPitch + j);
        });
      }
    });
  }

  // Adds to `out`.
  void weigh(int b, int kv_head, Range keys, const Real* weights, int count, Real* out) {
    const int pitch = pitch_for(p_.value_dim), vectors = ceil_div(p_.value_dim, kLanes);
    with_float_type(point_to(p_.v, b, kv_head, keys), [&](auto t) {
      for (int j = 0; j < length(keys); j += kAhead) {
        const int values = lesser(kAhead, length(keys) - j);
        in_pieces<4>(count, [&](auto rows, int row) {
          using Rows = decltype(rows);
          in_pieces<lesser(kAccumulators / Rows::value, 8)>(vectors, [&](auto size, int vector) {
            weigh_values<decltype(t), Rows::value, decltype(size)::value>(
                weights + row * kKeyPitch + j, pointers_ + j, values, vector * kLanes, row == 0,
                out + row * pitch + vector * kLanes, pitch);
          });
        });
      }
    });
  }

 private:
  // Sets `pointers_` to the rows of k or v and those that follow, and gives their dtype.
  FASTATTN_NOINLINE DType point_to(const View& view, int b, int kv_head, Range keys) {
    alignas(kCacheLine) static constexpr Real zeros[kMaxHeadDim] = {};
    const int width = int(view.size[3]);
    const bool in_place = view.stride[3] == 1 && width % kLanes == 0;
    if (in_place) {
      keys.end = lesser(keys.end + kAhead, batch_[b].k_length);
      batch_.for_each_run(view, b, kv_head, keys, [&](const Matrix rows, int first) {
        for (int j = 0; j < rows.lines; ++j) pointers_[first + j] = rows.at(j);
      });
      batch_.for_each_hidden_key(b, keys, [&](int j) { pointers_[j] = zeros; });
    } else {
      const int pitch = pitch_for(width);
      batch_.load_keys(view, b, kv_head, keys, false, room_, pitch);
      for (int j = 0; j < length(keys); ++j) pointers_[j] = room_ + j * pitch;
    }
    for (int j = length(keys); j < kKeyTile + kAhead; ++j) pointers_[j] = zeros;
    return in_place ? view.dtype : kRealDType;
  }

  const Batch& batch_;
  const Problem& p_;
  Real* room_;
  const void* pointers_[kKeyTile + kAhead];
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
