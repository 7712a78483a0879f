// Products of few queries with K and V, which are read in place and in their own dtype.
//
// Each key is reached through a pointer, so pages cost nothing. Scores have the keys on the lanes.
#pragma once

#include "cpu/tiles/batch.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// With more queries than this, it is faster to put the queries on the lanes.
constexpr int kFewQueries = greater(kLanes * 3 / 4, 3);

// How many vectors of sums each of `rows` rows can keep in registers.
constexpr int sums_per_row(int rows) {
  return lesser(4 * kBlockVectors / (rows == 3 ? 2 : rows), 8);
}

// Calls f(Count<rows>, first) for up to four rows at a time, each of which is a pass over the keys.
template <class F>
FASTATTN_INLINE void in_passes(int rows, F f) {
  const int odd = rows % 4 == 3 ? 3 : 0;
  in_pieces<4>(rows - odd, f);
  if (odd) f(Count<3>{}, rows - odd);
}

inline bool has_few_queries(const Sequence& s) {
  return s.q_length > 0 && s.q_extent <= kFewQueries;
}

// The scaled products of kRows queries with `count` keys, and with what fills their last vector.
template <class T, int kRows>
FASTATTN_NOINLINE void score_keys(const Real* queries, int pitch, int width,
                                  const void* const* keys, int count, const void* const* ahead,
                                  Real scale, Real* scores) {
  constexpr int kKeys = lesser(sums_per_row(kRows), kLanes);
  constexpr int kStep = kCacheLine / sizeof(T);
  for (int start = 0; start < count; start += kLanes) {
    Vec partial[kRows][kLanes];
    for (int first = 0; first < kLanes; first += kKeys) {
      Vec sums[kRows][kKeys];
      const T* rows[kKeys];
      FASTATTN_UNROLL
      for (int j = 0; j < kKeys; ++j) {
        rows[j] = static_cast<const T*>(keys[start + first + j]);
        FASTATTN_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r][j] = zero();
      }
      const int depth = start + first < count ? width : 0;
      for (int d = 0; d < depth; d += kLanes) {
        if (ahead && d % kStep == 0) {
          FASTATTN_UNROLL
          for (int j = 0; j < kKeys; ++j) {
            prefetch(static_cast<const T*>(ahead[start + first + j]) + d);
          }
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
    FASTATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      store(scores + r * kKeyPitch + start, sum_each(partial[r]) * splat(scale));
    }
  }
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

// Multiplies few queries with up to a tile of keys at a time.
class FewQueries {
 public:
  // The caller goes through this many key heads before it moves on to the next keys.
  explicit FewQueries(const Batch& batch, int heads_in_turn = 1)
      : batch_(batch),
        p_(batch.p),
        heads_in_turn_(heads_in_turn),
        prefetches_(gains_from_prefetching(batch)),
        room_(scratch(kKeyTile * pitch_for(greater(p_.head_dim, p_.value_dim)))) {}

  // Multiplies the queries by rows of k or v. A pair's result does not depend on which others come
  // with it.
  void score(const View& view, int b, int kv_head, Range keys, const Real* queries, int count,
             Real scale, Real* scores) {
    const int width = int(view.size[3]), pitch = pitch_for(width);
    const DType dtype = point_to(view, b, kv_head, keys);
    with_element_type(dtype, [&](auto t) {
      const int step = count > 1 ? run_of_keys(sizeof t) : kKeyTile;
      for (int j = 0; j < length(keys); j += step) {
        in_passes(count, [&](auto rows, int row) {
          score_keys<decltype(t), decltype(rows)::value>(
              queries + row * pitch, pitch, width, pointers_ + j, lesser(step, length(keys) - j),
              ahead(row, j), scale, scores + row * kKeyPitch + j);
        });
      }
    });
    if (dtype == DType::kInt8) apply_scales(scores, count, length(keys), scores);
  }

  // Adds weighted sums of the rows of k or v to `out`.
  void weigh(const View& view, int b, int kv_head, Range keys, const Real* weights, int count,
             Real* out) {
    const int width = int(view.size[3]), pitch = pitch_for(width),
              vectors = ceil_div(width, kLanes);
    const DType dtype = point_to(view, b, kv_head, keys);
    if (dtype == DType::kInt8) {
      if (!scaled_weights_) scaled_weights_ = scratch(kQueryTile * kKeyPitch);
      apply_scales(weights, count, length(keys), scaled_weights_);
      weights = scaled_weights_;
    }
    with_element_type(dtype, [&](auto t) {
      const int step = count > 1 || vectors > 8 ? run_of_keys(sizeof t) : kKeyTile;
      for (int j = 0; j < length(keys); j += step) {
        const int values = lesser(step, length(keys) - j);
        in_passes(count, [&](auto rows, int row) {
          using Rows = decltype(rows);
          in_pieces<sums_per_row(Rows::value)>(vectors, [&](auto size, int vector) {
            weigh_values<decltype(t), Rows::value, decltype(size)::value>(
                weights + row * kKeyPitch + j, pointers_ + j, values, vector * kLanes,
                ahead(row, j), out + row * pitch + vector * kLanes, pitch);
          });
        });
      }
    });
  }

 private:
  // How many keys to take at a time. Keys that are read more than once go in runs that stay in the
  // first-level cache. Short runs pace the prefetches better, and long ones suit compute-bound
  // work.
  int run_of_keys(size_t element_size) const {
    if (element_size == 1 && p_.head_dim <= 128) return kKeyTile;
    return prefetches_ && element_size > 2 ? greater(kLanes, 8) : 32;
  }

  // Applies each int8 row's scale to its score or weight, not to each of its elements.
  void apply_scales(const Real* from, int rows, int keys, Real* to) const {
    for (int row = 0; row < rows * kKeyPitch; row += kKeyPitch) {
      for (int j = 0; j < keys; j += kLanes) {
        store(to + row + j, load(from + row + j) * load(scales_ + j));
      }
    }
  }

  const void* const* ahead(int row, int key) const {
    return prefetches_ && row == 0 ? ahead_ + key : nullptr;
  }

  // Sets `pointers` to the rows of some keys, and then to zeros up to `count`.
  FASTATTN_INLINE void point(const View& view, int b, int kv_head, Range keys, int count,
                             const void** pointers) const {
    if (!keys.empty()) {
      batch_.for_each_run(view, b, kv_head, keys, [&](const Matrix rows, int first) {
        const char* row = rows.data;
        for (int j = 0; j < rows.lines; ++j, row += rows.line_step) pointers[first + j] = row;
      });
    }
    for (int j = length(keys); j < count; ++j) pointers[j] = kZeros;
  }

  // Sets `ahead_` to the rows that will be read after these.
  void point_ahead(const View& view, int b, int kv_head, Range keys) {
    const void* next[kKeyTile];
    if ((++kv_head) % heads_in_turn_ == 0) {
      kv_head -= heads_in_turn_;
      keys = {keys.end, lesser(keys.end + kKeyTile, batch_[b].k_length)};
    }
    point(view, b, kv_head, view.stride[3] == 1 ? keys : Range{0, 0}, kKeyTile, next);
    // Memory serves several streams at once faster than one, if each is a few kilobytes long.
    size_of(view.dtype) > 2 ? in_turns<8>(next) : in_turns<4>(next);
  }

  template <int kStreams>
  void in_turns(const void* const* rows) {
    constexpr int kRun = kKeyTile / kStreams;
    for (int j = 0; j < kRun; ++j) {
      FASTATTN_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) {
        ahead_[j * kStreams + stream] = rows[stream * kRun + j];
      }
    }
  }

  // Sets `pointers_` to the rows of k or v, and gives their dtype.
  FASTATTN_NOINLINE DType point_to(const View& view, int b, int kv_head, Range keys) {
    if (prefetches_) point_ahead(view, b, kv_head, keys);
    const int width = int(view.size[3]), pitch = pitch_for(width);
    const int count = whole_vectors(length(keys));
    if (view.stride[3] == 1 && width % kLanes == 0) {
      point(view, b, kv_head, keys, count, pointers_);
      batch_.for_each_hidden_key(b, keys, [&](int j) { pointers_[j] = kZeros; });
      if (view.dtype == DType::kInt8) {
        batch_.load_scales(view, b, kv_head, keys, scales_);
        fill(scales_ + length(keys), count - length(keys), Real(0));
      }
      return view.dtype;
    }
    batch_.load_keys(view, b, kv_head, keys, false, room_, pitch);
    for (int j = 0; j < count; ++j) pointers_[j] = j < length(keys) ? room_ + j * pitch : kZeros;
    return kRealDType;
  }

  // Whether to prefetch in software. The processor's own prefetcher keeps up with a sequential walk
  // over what its caches can hold. It does not work ahead during the longer arithmetic of grouped
  // heads, and in a model those keys are cold at any size, since the other layers are read between
  // two calls.
  static bool gains_from_prefetching(const Batch& batch) {
    const Problem& p = batch.p;
    if (batch.keys <= int64_t(p.batch) * kKeyTile) return false;
    const bool is_dense = !p.page_table && p.k.stride[2] == p.head_dim;
    const double elements = double(batch.keys) * p.kv_heads * (p.head_dim + p.value_dim);
    return !is_dense || elements * size_of(p.k.dtype) > (p.group_size() > 1 ? 2e5 : 12e6);
  }

  alignas(kCacheLine) static constexpr Real kZeros[kMaxHeadDim] = {};

  const Batch& batch_;
  const Problem& p_;
  const int heads_in_turn_;
  const bool prefetches_;
  Real* room_;
  Real* scaled_weights_ = nullptr;
  Real scales_[kKeyTile];
  const void* pointers_[kKeyTile];
  const void* ahead_[kKeyTile];
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
