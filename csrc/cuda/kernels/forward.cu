// The forward pass. A block keeps a tile of one head's queries and streams the keys past it.
#include "cuda/launch/grid.cuh"
#include "cuda/scores/running_attention.cuh"
#include "cuda/scores/tile_walk.cuh"
#include "cuda/tiles/keys.cuh"

namespace fastattn::gpu {
namespace {

template <class V>
constexpr Shape kShape = forward_shape(V::kDim, V::kGeneral, kTuring);

template <class V>
FASTATTN_DEVICE void forward(const Forward& a) {
  constexpr Shape shape = kShape<V>;
  constexpr int kRows = shape.rows, kKeys = shape.columns, kWarpRows = shape.warp_rows();
  constexpr int kM = kWarpRows / 16, kWarpKeys = kKeys / shape.warps;
  const Problem& p = a.problem;

  const Work work = TileGrid::of_queries(p, kRows).work(true);
  const int b = work.b, h = work.h, first_query = work.first_row, kv_head = h / p.group_size();
  const Sequence s = V::kGeneral ? sequence_with_pages(p, b, shape.threads()) : sequence(p, b);
  if (first_query >= s.q_extent) return;

  const int warp = warp_index(), warp_query = first_query + warp * kWarpRows;
  const Tile<V::kDim> memory{shared_memory()}, q = memory.from(warp * kWarpRows);
  const Stages<V::kDim, kKeys> stages{memory.from(kRows)};
  RowReader<kWarpRows>(p.q, b, h, s.q_start).copy_first(q, 0, warp_query, s.q_length - warp_query);

  const Head head = read_head(p, b, h);
  const KeyReader<kWarpKeys, V::kGeneral> reader(p, s, b, kv_head);
  TileWalk<false> walk(a.block_mask, s, b, h, first_query, shape);
  RunningAttention<V, kM, kKeys> attention(p);
  stream_tiles(
      walk,
      [&](Visit tile, int stage) {
        reader.copy(stages.first(stage), stages.second(stage), warp * kWarpKeys,
                    tile.column() + warp * kWarpKeys, tile.checks().mask);
      },
      [&](Visit tile, int stage) {
        if (tile.is_hidden_from_warp()) return;
        const TilePlace<false> place{a.block_mask, head, warp_query, tile.column()};
        attention.step(p, s, place, tile.checks(), q, stages.first(stage), stages.second(stage));
      });

  RowEnd ends[2 * kM];
  FASTATTN_UNROLL
  for (int r = 0; r < 2 * kM; ++r) {
    ends[r] = finish_row(p, h, s.valid, attention.softmax.row_max(r), attention.softmax.row_sum(r));
    const int i = warp_query + lane_row() + slot_row(r);
    if (a.stats && lane_column() == 0 && i < s.q_extent) {
      store_stats(p, a.stats, row_number(p, b, h, s.q_start + i), ends[r]);
    }
  }
  store_rows<typename V::Type>(rows_of(a.out, b, h, s.q_start + warp_query),
                               s.q_extent - warp_query, q, attention.out,
                               [&](float x, int r) { return ends[r].normalise(x); });
}

template <class V>
FASTATTN_KERNEL(kShape<V>.threads(), kShape<V>.resident)
forward_kernel(FASTATTN_ARGUMENTS Forward arguments) {
  if constexpr (V::kExists) forward<V>(arguments);
}

}  // namespace

void launch(const Queue& queue, const Forward& arguments) {
  const Problem& p = arguments.problem;
  with_variant(p, needs_general_variant(p), [&](auto variant) {
    using V = decltype(variant);
    const Shape shape = forward_shape(V::kDim, V::kGeneral, queue.turing());
    const int blocks = TileGrid::of_queries(p, shape.rows).blocks();
    launch_kernel<forward_kernel<V>>(queue, blocks, shape.threads(), forward_bytes(shape, V::kDim),
                                     arguments);
  });
}

}  // namespace fastattn::gpu
