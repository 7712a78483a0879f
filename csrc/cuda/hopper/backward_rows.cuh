// The two passes over query rows around the backward kernel: one gathers what it needs of each
// row and clears the sums of dQ, the other rounds those sums into the gradient.
#pragma once

#include "cuda/hopper/fragment.cuh"
#include "cuda/hopper/hopper.h"
#include "cuda/hopper/tile.cuh"

namespace fastattn::gpu::hopper {

// A query tile's dQ is two squares of 64 x 64, one for each consumer warpgroup.
template <int kDim>
constexpr int kBackwardQueries = 2 * kGroupRows * kPanelWidth / kDim;

// In the order of the accumulators: warp, block of 8 columns, lane.
struct QuerySums {
  float4 values[8][kPanelWidth / 8][32];
};

// A weight is exp2((score - shift) * log2(e) - lse). The shift is 0 unless the row's scores are so
// large that one number cannot hold both their maximum and the logarithm of their sum.
template <int kQueries>
struct alignas(16) RowTerms {
  float lse[kQueries], delta[kQueries], shift[kQueries];
  int any_shift;
};

template <int kDim>
struct Workspace {
  static constexpr int kQueries = kBackwardQueries<kDim>;

  QuerySums* sums;
  RowTerms<kQueries>* terms;
  int* counter;
  int64_t head_tiles;

  // A packed sequence starts a new tile, which takes at most one more for each.
  static int64_t tiles_of_a_head(const Problem& p) {
    return p.cu_seqlens_q ? p.q.size[2] / kQueries + p.batch
                          : int64_t(p.batch) * ceil_div(p.max_q, kQueries);
  }
  static int64_t bytes(const Problem& p) {
    return tiles_of_a_head(p) * p.heads * (sizeof(*sums) + sizeof(*terms)) + sizeof(*counter);
  }
  Workspace(const Problem& p, void* memory) : head_tiles(tiles_of_a_head(p)) {
    sums = static_cast<QuerySums*>(memory);
    terms = reinterpret_cast<RowTerms<kQueries>*>(sums + head_tiles * p.heads);
    counter = reinterpret_cast<int*>(terms + head_tiles * p.heads);
  }

  __device__ __forceinline__ int64_t first_tile(const Problem& p, int q_start, int b, int h) const {
    return h * head_tiles +
           (p.cu_seqlens_q ? q_start / kQueries + b : int64_t(b) * ceil_div(p.max_q, kQueries));
  }
};

constexpr int kRowThreads = 2 * kGroupThreads;

template <int kDim>
struct RowArguments {
  Backward call;
  Workspace<kDim> workspace;
};

// Where the block of a row pass works: one query tile of one head.
template <int kDim>
struct RowBlock {
  Sequence s;
  int b, h, first_row;
  int64_t tile;

  __device__ __forceinline__ RowBlock(const Problem& p, const Workspace<kDim>& workspace,
                                      int index) {
    const int tiles = ceil_div(p.max_q, kBackwardQueries<kDim>);
    b = index / tiles / p.heads;
    h = index / tiles % p.heads;
    first_row = index % tiles * kBackwardQueries<kDim>;
    s = sequence(p, b);
    tile = workspace.first_tile(p, s.q_start, b, h) + index % tiles;
  }
};

template <class T>
__device__ __forceinline__ float dot_of_eight(Chunk left, Chunk right) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    sum += widen<T>(left.pairs[i / 2] >> i % 2 * 16) * widen<T>(right.pairs[i / 2] >> i % 2 * 16);
  }
  return sum;
}

template <class T, int kDim>
__global__ void __launch_bounds__(kRowThreads)
    hopper_prepare_rows(const __grid_constant__ RowArguments<kDim> arguments) {
  constexpr float kLargestUnshifted = 1024;
  constexpr int kQueries = kBackwardQueries<kDim>, kLanes = kDim / 8;
  constexpr int kRowsAtOnce = kRowThreads / kLanes;
  __shared__ float dots[kQueries];
  const Problem& p = arguments.call.problem;
  const Backward& t = arguments.call;
  const Workspace<kDim>& workspace = arguments.workspace;
  if (blockIdx.x == 0 && threadIdx.x == 0) *workspace.counter = 0;
  // From the end, so that the first tiles are still in L2 when the backward kernel starts.
  const RowBlock<kDim> block(p, workspace, gridDim.x - 1 - blockIdx.x);
  const Sequence& s = block.s;
  if (block.first_row >= s.q_extent) return;

  const int column = threadIdx.x % kLanes * 8;
  Chunk out[kQueries / kRowsAtOnce] = {}, d_out[kQueries / kRowsAtOnce] = {};
#pragma unroll
  for (int i = 0; i < kQueries / kRowsAtOnce; ++i) {
    const int row = block.first_row + i * kRowsAtOnce + threadIdx.x / kLanes;
    if (row >= s.q_length || column >= p.value_dim) continue;
    const auto load = [&](const View& view) {
      const Element* first = view.at<Element>(block.b, block.h, s.q_start + row) + column;
      return load_global(reinterpret_cast<const Chunk*>(first));
    };
    out[i] = load(t.out);
    d_out[i] = load(t.d_out);
  }
  float4* sums = &workspace.sums[block.tile].values[0][0][0];
#pragma unroll
  for (int i = 0; i < int(sizeof(QuerySums) / sizeof(float4)); i += kRowThreads) {
    sums[i + threadIdx.x] = float4{};
  }
#pragma unroll
  for (int i = 0; i < kQueries / kRowsAtOnce; ++i) {
    const float dot = sum_over_lanes<kLanes>(dot_of_eight<T>(out[i], d_out[i]));
    if (column == 0) dots[i * kRowsAtOnce + threadIdx.x / kLanes] = dot;
  }
  __syncthreads();

  RowTerms<kQueries>& terms = workspace.terms[block.tile];
  float shift = 0;
  if (threadIdx.x < kQueries) {
    const int row = block.first_row + threadIdx.x;
    const auto at = [&](const View& view, int index) -> float& {
      return *view.at<float>(index, block.b, block.h, s.q_start + row);
    };
    float lse = INFINITY, delta = dots[threadIdx.x];
    if (row < s.q_extent && t.d_lse) delta -= at(t.d_lse, 0);
    if (row < s.q_extent && t.delta) at(t.delta, 0) = delta;
    if (row < s.q_length) {
      const float row_max = at(t.stats, 0), log_sum = at(t.stats, 1);
      if (row_max != -INFINITY) {
        shift = fabsf(row_max) > kLargestUnshifted ? row_max : 0;
        lse = (row_max - shift + log_sum) * kLog2e;
      }
    }
    terms.lse[threadIdx.x] = lse;
    terms.delta[threadIdx.x] = lse == INFINITY ? 0 : delta;
    terms.shift[threadIdx.x] = shift;
  }
  const int any_shift = __syncthreads_or(shift != 0);
  if (threadIdx.x == 0) terms.any_shift = any_shift;
}

template <class T, int kDim>
__global__ void __launch_bounds__(kRowThreads)
    hopper_finish_rows(const __grid_constant__ RowArguments<kDim> arguments) {
  const auto& [t, workspace] = arguments;
  const Problem& p = t.problem;
  // From the end, where the backward kernel's last sums are still in L2.
  const RowBlock<kDim> block(p, workspace, gridDim.x - 1 - blockIdx.x);
  if (block.first_row >= block.s.q_extent) return;
  float d_q[kPanelWidth / 8][4];
#pragma unroll
  for (int i = 0; i < kPanelWidth / 8; ++i) {
    const float4 sum = workspace.sums[block.tile].values[threadIdx.x / 32][i][threadIdx.x % 32];
    d_q[i][0] = sum.x, d_q[i][1] = sum.y, d_q[i][2] = sum.z, d_q[i][3] = sum.w;
  }
  const int square = threadIdx.x / kGroupThreads * 64;
  const float scale[2] = {float(p.scale), float(p.scale)};
  query_rows<T>(t.d_q, block.s, block.b, block.h)
      .store(d_q, scale, block.first_row + (kDim == 64 ? square : 0), kDim == 64 ? 0 : square);
}

}  // namespace fastattn::gpu::hopper
