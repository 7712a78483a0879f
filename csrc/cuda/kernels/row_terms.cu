// The steps of the backward pass that go over the queries alone. The first finds the three numbers
// that the others need of each query, and clears the sums of its gradient. The last rounds those.
#include "common/sequence.h"
#include "cuda/launch/grid.cuh"
#include "cuda/scores/score_gradients.cuh"
#include "cuda/tiles/query_sums.cuh"

namespace fastattn::gpu {
namespace {

constexpr int kLanesPerRow = 8, kRows = 32, kThreads = kRows * kLanesPerRow;

template <class T>
FASTATTN_DEVICE float dot(const Chunk& x, const Chunk& y) {
  float sum = 0;
  FASTATTN_UNROLL
  for (int n = 0; n < 4; ++n) {
    sum += widen<T>(Element(x.pairs[n])) * widen<T>(Element(y.pairs[n]));
    sum += widen<T>(Element(x.pairs[n] >> 16)) * widen<T>(Element(y.pairs[n] >> 16));
  }
  return sum;
}

// The query that a thread works on, with the other kLanesPerRow - 1 threads of its row.
struct ThreadQuery {
  int b, h, i, lane;
};

FASTATTN_DEVICE ThreadQuery thread_query(const Problem& p) {
  const Work work = TileGrid::of_queries(p, kRows).work(false);
  return {.b = work.b,
          .h = work.h,
          .i = work.first_row + thread_index() / kLanesPerRow,
          .lane = thread_index() % kLanesPerRow};
}

template <class T>
FASTATTN_KERNEL(kThreads, 1)
row_terms_kernel(FASTATTN_ARGUMENTS BackwardStart a) {
  const Problem& p = a.problem;
  const auto [b, h, i, lane] = thread_query(p);
  const Sequence s = sequence(p, b);
  const int row = s.q_start + i;
  const int64_t index = row_number(p, b, h, row);

  float delta = 0;
  if (i < s.q_length) {
    const auto* out = reinterpret_cast<const Chunk*>(a.out.at<Element>(b, h, row));
    const auto* d_out = reinterpret_cast<const Chunk*>(a.d_out.at<Element>(b, h, row));
    for (int c = lane; c < p.value_dim / kChunkElements; c += kLanesPerRow) {
      delta += dot<T>(load_global(out + c), load_global(d_out + c));
    }
    const int dim = head_dim_bucket(p);
    for (int c = lane; a.d_q_sums && c < dim / kChunkElements; c += kLanesPerRow) {
      store_global(query_sums(a.d_q_sums, dim, index, c, 0), FourFloats{});
      store_global(query_sums(a.d_q_sums, dim, index, c, 1), FourFloats{});
    }
  }
  delta = sum_over_lanes<kLanesPerRow>(delta);
  if (lane != 0 || i >= s.q_extent) return;
  if (a.d_lse) delta -= load_global(a.d_lse.at<float>(b, h, row));
  const float max = load_global(a.stats + index);
  const float log_sum = load_global(a.stats + row_count(p) + index);
  store_global(a.terms + index,
               RowTerms{.shift = shift_for(max), .log2_sum = log_sum * kLog2e, .delta = delta});
}

template <class T>
FASTATTN_KERNEL(kThreads, 1)
round_query_sums_kernel(FASTATTN_ARGUMENTS BackwardEnd a) {
  const Problem& p = a.problem;
  const auto [b, h, i, lane] = thread_query(p);
  const Sequence s = sequence(p, b);
  if (i >= s.q_extent) return;
  const int64_t index = row_number(p, b, h, s.q_start + i);
  const bool is_padding = i >= s.q_length;
  const float scale = p.scale;
  for (int c = lane; c < p.head_dim / kChunkElements; c += kLanesPerRow) {
    const FourFloats even = load_global(query_sums(a.d_q_sums, head_dim_bucket(p), index, c, 0));
    const FourFloats odd = load_global(query_sums(a.d_q_sums, head_dim_bucket(p), index, c, 1));
    Chunk chunk;
    FASTATTN_UNROLL
    for (int n = 0; n < 4; ++n) {
      chunk.pairs[n] = pack<T>(finish_gradient(even.x[n], scale, is_padding, s),
                               finish_gradient(odd.x[n], scale, is_padding, s));
    }
    store_global(reinterpret_cast<Chunk*>(a.d_q.at<Element>(b, h, s.q_start + i)) + c, chunk);
  }
}

}  // namespace

void launch(const Queue& queue, const BackwardStart& arguments) {
  const Problem& p = arguments.problem;
  const int blocks = TileGrid::of_queries(p, kRows).blocks();
  with_element_type(p, [&](auto element) {
    launch_kernel<row_terms_kernel<decltype(element)>>(queue, blocks, kThreads, 0, arguments);
  });
}

void launch(const Queue& queue, const BackwardEnd& arguments) {
  const Problem& p = arguments.problem;
  const int blocks = TileGrid::of_queries(p, kRows).blocks();
  with_element_type(p, [&](auto element) {
    launch_kernel<round_query_sums_kernel<decltype(element)>>(queue, blocks, kThreads, 0,
                                                              arguments);
  });
}

}  // namespace fastattn::gpu
