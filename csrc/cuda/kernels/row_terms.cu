// The first step of the backward pass: the three numbers that it needs of each query.
#include "common/sequence.h"
#include "cuda/launch/grid.cuh"
#include "cuda/scores/softmax.cuh"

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

template <class T>
FASTATTN_KERNEL(kThreads, 1)
row_terms_kernel(FASTATTN_ARGUMENTS Preparation a) {
  const Problem& p = a.problem;
  const auto [b, h, first_query] = TileGrid::of_queries(p, kRows).work(false);
  const int i = first_query + thread_index() / kLanesPerRow, lane = thread_index() % kLanesPerRow;
  const Sequence s = sequence(p, b);
  const int row = s.q_start + i;

  float delta = 0;
  if (i < s.q_length) {
    const auto* out = reinterpret_cast<const Chunk*>(a.out.at<Element>(b, h, row));
    const auto* d_out = reinterpret_cast<const Chunk*>(a.d_out.at<Element>(b, h, row));
    for (int c = lane; c < p.value_dim / kChunkElements; c += kLanesPerRow) {
      delta += dot<T>(load_global(out + c), load_global(d_out + c));
    }
  }
  delta = sum_over_lanes<kLanesPerRow>(delta);
  if (lane != 0 || i >= s.q_extent) return;
  if (a.d_lse) delta -= load_global(a.d_lse.at<float>(b, h, row));
  const int64_t index = row_number(p, b, h, row);
  const float max = load_global(a.stats + index);
  const float log_sum = load_global(a.stats + row_count(p) + index);
  store_global(a.terms + index, RowTerms{shift_for(max), log_sum * kLog2e, delta, 0});
}

}  // namespace

void launch(const Queue& queue, const Preparation& arguments) {
  const Problem& p = arguments.problem;
  const int blocks = TileGrid::of_queries(p, kRows).blocks();
  with_element_type(p, [&](auto element) {
    launch_kernel<row_terms_kernel<decltype(element)>>(queue, blocks, kThreads, 0, arguments);
  });
}

}  // namespace fastattn::gpu
