// The gradients of the bias and of the relative bias, which are sums of the scores' gradients.
//
// A tile passes through shared memory, so that a block adds to each entry once a tile, and barriers
// order its tiles. The sums then repeat bit for bit wherever one block alone adds to an entry.
#pragma once

#include "common/sequence.h"
#include "cuda/launch/arguments.h"
#include "cuda/tiles/fragments.cuh"

namespace fastattn::gpu {

// The sums for one tile of queries of one head. Every member is called by the whole block.
template <int kRows, int kKeys, int kWarps>
class TableGradients {
 public:
  FASTATTN_DEVICE TableGradients(const QueryGradients& a, const Sequence& s, int b, int h,
                                 int first_query)
      : a_(a), s_(s), b_(b), h_(h), first_query_(first_query) {}

  FASTATTN_DEVICE bool wanted() const { return a_.d_bias || a_.d_relative_bias; }

  // Adds one tile. `scratch` has room for it in fp32, and other warps may be reading that until
  // they get here.
  template <int kN>
  FASTATTN_DEVICE void add_tile(float (&gradients)[1][kN][4], int first_key,
                                SharedAddress scratch) {
    sync_block();
    for_each(gradients, [&](float gradient, int r, int c) {
      const int row = thread_index() / kWarpSize * 16 + lane_row() + slot_row(r);
      store_shared(staged(scratch, row, lane_column() + slot_column(c)), gradient);
    });
    sync_block();
    const int rows = lesser(s_.q_length - first_query_, int(kRows));
    const int keys = lesser(s_.k_length - first_key, int(kKeys));
    if (a_.d_bias) add_to_bias(scratch, rows, keys, first_key);
    if (a_.d_relative_bias) add_diagonals(scratch, rows, keys, first_key);
  }

  FASTATTN_DEVICE void finish() {
    if (!s_.valid) poison();
    if (!a_.d_relative_bias) return;
    const float before = sum_over_lanes<kWarpSize>(before_);
    const float after = sum_over_lanes<kWarpSize>(after_);
    const int radius = a_.problem.relative_radius();
    for (int warp = 0; warp < kWarps; ++warp) {
      if (thread_index() == warp * kWarpSize) {
        atomic_add(relative_entry(-radius), before);
        atomic_add(relative_entry(radius), after);
      }
      sync_block();
    }
  }

 private:
  static constexpr int kThreads = kWarps * kWarpSize;

  // Rows are rotated against bank conflicts.
  static FASTATTN_DEVICE SharedAddress staged(SharedAddress scratch, int row, int column) {
    return scratch + (row * kKeys + ((column + 8 * row) & (kKeys - 1))) * int(sizeof(float));
  }

  FASTATTN_DEVICE float* relative_entry(int distance) const {
    return a_.d_relative_bias.at<float>(b_, h_, 0) + a_.problem.relative_radius() + distance;
  }

  FASTATTN_DEVICE void add_to_entry(int i, int j, float x) const {
    const View& table = a_.d_bias;
    if (table.dtype == DType::kFloat32) return atomic_add(table.at<float>(b_, h_, i, j), x);
    const uint32_t bits = table.dtype == DType::kFloat16 ? pack<Half>(x, 0) : pack<BFloat16>(x, 0);
    store_global(table.at<Element>(b_, h_, i, j), Element(bits));
  }

  FASTATTN_DEVICE void add_to_bias(SharedAddress scratch, int rows, int keys, int first_key) const {
    // How many scores, along each axis, share an entry.
    const int down = a_.d_bias.size[2] == 1 ? rows : 1, across = a_.d_bias.size[3] == 1 ? keys : 1;
    const int column = thread_index() % kKeys;
    if (column + across > keys) return;
    FASTATTN_NO_UNROLL
    for (int row = thread_index() / kKeys; row + down <= rows; row += kThreads / kKeys) {
      float sum = 0;
      FASTATTN_NO_UNROLL
      for (int r = row; r < row + down; ++r) {
        FASTATTN_NO_UNROLL
        for (int c = column; c < column + across; ++c) {
          sum += load_shared<float>(staged(scratch, r, c));
        }
      }
      add_to_entry(first_query_ + row, first_key + column, sum);
    }
  }

  // A thread sums one diagonal. Those beyond the table's ends share its outermost entries, so they
  // wait in registers for `finish`.
  FASTATTN_DEVICE void add_diagonals(SharedAddress scratch, int rows, int keys, int first_key) {
    static_assert(kRows + kKeys - 1 <= kThreads);
    const int diagonal = thread_index() - (kRows - 1);
    const int begin = greater(diagonal, 0), end = lesser(keys, rows + diagonal);
    if (end <= begin) return;
    float sum = 0;
    for (int c = begin; c < end; ++c) sum += load_shared<float>(staged(scratch, c - diagonal, c));
    const int distance = first_key + diagonal - first_query_ - s_.offset;
    const int radius = a_.problem.relative_radius();
    if (distance <= -radius) {
      before_ += sum;
    } else if (distance >= radius) {
      after_ += sum;
    } else {
      atomic_add(relative_entry(distance), sum);
    }
  }

  FASTATTN_DEVICE void poison() const {
    FASTATTN_NO_UNROLL
    for (int i = first_query_; i < lesser(first_query_ + kRows, s_.q_extent); ++i) {
      FASTATTN_NO_UNROLL
      for (int j = thread_index(); j < a_.d_bias.size[3]; j += kThreads) add_to_entry(i, j, kNaN);
    }
    FASTATTN_NO_UNROLL
    for (int n = thread_index(); n < a_.d_relative_bias.size[3]; n += kThreads) {
      atomic_add(relative_entry(n - a_.problem.relative_radius()), kNaN);
    }
  }

  const QueryGradients& a_;
  const Sequence& s_;
  int b_, h_, first_query_;
  float before_ = 0, after_ = 0;
};

}  // namespace fastattn::gpu
