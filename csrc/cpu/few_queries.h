// Products of few queries with K and V, which are read in place and in their own dtype.
//
// Each key is reached through a pointer, so pages cost nothing. Scores have the keys on the lanes.
#pragma once

#include "cpu/batch.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// More than this fill enough of a vector's lanes.
constexpr int kFewQueries = greater(kLanes * 3 / 4, 3);
constexpr int kValuesAtOnce = 16;
constexpr int kAccumulators = 4 * kBlockVectors;

inline bool has_few_queries(const Sequence& s) {
  return s.q_length > 0 && s.q_extent <= kFewQueries;
}

// The scaled products of kRows queries with kLanes keys.
template <class T, int kRows>
FASTATTN_NOINLINE void score_keys(const Real* queries, int pitch, int width,
                                  const void* const* keys, const void* const* ahead, Real scale,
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
      if (ahead && d * sizeof(T) % kCacheLine == 0) {
        FASTATTN_UNROLL
        for (int j = 0; j < kKeys; ++j) prefetch(static_cast<const T*>(ahead[first + j]) + d);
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
                                    int column, const void* const* ahead, Real* out, int pitch) {
  Vec sums[kRows][kVectors];
  FASTATTN_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i / kVectors][i % kVectors] = load(out + i / kVectors * pitch + i % kVectors * kLanes);
  }
  for (int j = 0; j < count; ++j) {
    const T* row = static_cast<const T*>(values[j]) + column;
    FASTATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (ahead && v * kLanes * sizeof(T) % kCacheLine == 0) {
        prefetch(static_cast<const T*>(ahead[j]) + column + v * kLanes);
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
  // The caller goes through this many key heads before it moves on to the next keys.
  explicit FewQueries(const Batch& batch, int heads_in_turn = 1)
      : batch_(batch),
        p_(batch.p),
        heads_in_turn_(heads_in_turn),
        room_(scratch(kKeyTile * pitch_for(greater(p_.head_dim, p_.value_dim)))) {}

  // The result for a query and a key does not depend on which others come with them.
  void score(int b, int kv_head, Range keys, const Real* queries, int count, Real* scores) {
    const int pitch = pitch_for(p_.head_dim);
    with_float_type(point_to(p_.k, b, kv_head, keys), [&](auto t) {
      for (int j = 0; j < length(keys); j += kLanes) {
        in_pieces<4>(count, [&](auto rows, int row) {
          score_keys<decltype(t), decltype(rows)::value>(
              queries + row * pitch, pitch, p_.head_dim, pointers_ + j,
              row == 0 ? ahead_ + j : nullptr, Real(p_.scale), scores + row * kKeyPitch + j);
        });
      }
    });
  }

  // Adds to `out`.
  void weigh(int b, int kv_head, Range keys, const Real* weights, int count, Real* out) {
    const int pitch = pitch_for(p_.value_dim), vectors = ceil_div(p_.value_dim, kLanes);
    with_float_type(point_to(p_.v, b, kv_head, keys), [&](auto t) {
      for (int j = 0; j < length(keys); j += kValuesAtOnce) {
        const int values = lesser(kValuesAtOnce, length(keys) - j);
        in_pieces<4>(count, [&](auto rows, int row) {
          using Rows = decltype(rows);
          in_pieces<lesser(kAccumulators / Rows::value, 8)>(vectors, [&](auto size, int vector) {
            weigh_values<decltype(t), Rows::value, decltype(size)::value>(
                weights + row * kKeyPitch + j, pointers_ + j, values, vector * kLanes,
                row == 0 ? ahead_ + j : nullptr, out + row * pitch + vector * kLanes, pitch);
          });
        });
      }
    });
  }

 private:
  // Sets `pointers_` to the rows of k or v and `ahead_` to the next tile's, and gives their dtype.
  FASTATTN_NOINLINE DType point_to(const View& view, int b, int kv_head, Range keys) {
    alignas(kCacheLine) static constexpr Real zeros[kMaxHeadDim] = {};
    const auto point = [&](const void** pointers, int head, Range range) {
      if (!range.empty()) {
        batch_.for_each_run(view, b, head, range, [&](const Matrix rows, int first) {
          for (int j = 0; j < rows.lines; ++j) pointers[first + j] = rows.at(j);
        });
      }
      fill<const void*>(pointers + length(range), kKeyTile - length(range), zeros);
    };
    // Memory serves several streams at once faster than one, so the prefetches take turns among
    // them.
    constexpr int kStreams = 3;
    const void* next[kKeyTile];
    const Range next_keys{keys.end, lesser(keys.end + kKeyTile, batch_[b].k_length)};
    if (view.stride[3] != 1) {
      point(next, kv_head, {0, 0});
    } else if ((kv_head + 1) % heads_in_turn_ != 0) {
      point(next, kv_head + 1, keys);
    } else {
      point(next, kv_head + 1 - heads_in_turn_, next_keys);
    }
    FASTATTN_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      constexpr int kRun = kKeyTile / kStreams;
      for (int j = 0; j < kRun; ++j) ahead_[j * kStreams + stream] = next[stream * kRun + j];
    }

    const int width = int(view.size[3]), pitch = pitch_for(width);
    if (view.stride[3] == 1 && width % kLanes == 0) {
      point(pointers_, kv_head, keys);
      batch_.for_each_hidden_key(b, keys, [&](int j) { pointers_[j] = zeros; });
      return view.dtype;
    }
    batch_.load_keys(view, b, kv_head, keys, false, room_, pitch);
    for (int j = 0; j < kKeyTile; ++j) pointers_[j] = j < length(keys) ? room_ + j * pitch : zeros;
    return kRealDType;
  }

  const Batch& batch_;
  const Problem& p_;
  const int heads_in_turn_;
  Real* room_;
  const void* pointers_[kKeyTile];
  const void* ahead_[kKeyTile];
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
