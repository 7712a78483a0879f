// The gradient of q, and with it those of the two bias tables. A block keeps a tile of one head's
// queries and streams the keys past it, so no other block adds to its rows of the gradient. That
// takes two products again that key_gradients.cu also takes, but needs no atomics.
#include "cuda/launch/grid.cuh"
#include "cuda/scores/score_gradients.cuh"
#include "cuda/scores/table_gradients.cuh"
#include "cuda/scores/tile_walk.cuh"
#include "cuda/tiles/keys.cuh"
#include "cuda/tiles/products.cuh"

namespace fastattn::gpu {
namespace {

template <class V>
constexpr Shape kShape = query_gradient_shape(V::kDim, V::kGeneral, kTuring);

// How many sequences, heads and tiles of queries one block takes in turn. In deterministic mode it
// takes all those that add to the same entries of a table's gradient.
struct Turns {
  int batch, heads, tiles;

  FASTATTN_INLINE Turns(const QueryGradients& a, int rows) {
    const auto shared = [&](int axis) {
      return a.problem.deterministic &&
             (a.d_bias.size[axis] == 1 || a.d_relative_bias.size[axis] == 1);
    };
    batch = shared(0) ? a.problem.batch : 1;
    heads = shared(1) ? a.problem.heads : 1;
    tiles = shared(2) ? ceil_div(a.problem.max_q, rows) : 1;
  }

  FASTATTN_INLINE int64_t count() const { return int64_t(batch) * heads * tiles; }

  int blocks(const Problem& p, int rows) const {
    if (count() == 1) return TileGrid::of_queries(p, rows).blocks();
    return block_count({p.batch, p.heads, ceil_div(p.max_q, rows)}) / count();
  }

  // Each axis is spread over either the blocks or the turns.
  FASTATTN_DEVICE Work work(const Problem& p, int rows, int turn) const {
    int block = block_index();
    const int tile = take(block, ceil_div(p.max_q, rows) / tiles) + take(turn, tiles);
    const int h = take(block, p.heads / heads) + take(turn, heads);
    return {block + turn, h, tile * rows};
  }
};

template <class V>
FASTATTN_DEVICE void query_gradients(const QueryGradients& a, int b, int h, int first_query) {
  using T = typename V::Type;
  constexpr Shape shape = kShape<V>;
  constexpr int kRows = shape.rows, kKeys = shape.columns, kWarpRows = shape.warp_rows();
  constexpr int kM = kWarpRows / 16, kWarpKeys = kKeys / shape.warps;
  const Problem& p = a.problem;
  const Sequence s = sequence(p, b);
  if (first_query >= s.q_extent) return;

  const int warp = warp_index(), warp_query = first_query + warp * kWarpRows;
  const int warp_row = s.q_start + warp_query, kv_head = h / p.group_size();
  const Tile<V::kDim> memory{shared_memory()}, q = memory.from(warp * kWarpRows);
  const Tile<V::kDim> d_out = q.from(kRows);
  const Stages<V::kDim, kKeys> stages{memory.from(2 * kRows)};
  RowReader<kWarpRows>(p.q, b, h, warp_row).copy_first(q, 0, 0, s.q_length - warp_query);
  RowReader<kWarpRows>(a.d_out, b, h, warp_row).copy_first(d_out, 0, 0, s.q_length - warp_query);
  const auto is_padding = [&](int r) {
    return warp_query + lane_row() + slot_row(r) >= s.q_length;
  };
  RowTerms terms[2 * kM];
  FASTATTN_UNROLL
  for (int r = 0; r < 2 * kM; ++r) {
    const int64_t row = row_number(p, b, h, warp_row + lane_row() + slot_row(r));
    terms[r] = is_padding(r) ? RowTerms{} : load_global(a.terms + row);
  }

  const Head head = read_head(p, b, h);
  const KeyReader<kWarpKeys, V::kGeneral> reader(p, s, b, kv_head);
  TileWalk<false> walk(a.block_mask, s, b, h, first_query, shape);
  TableGradients<kRows, kKeys, shape.warps> tables(a, s, b, h, first_query);
  float d_q[kM][V::kDim / 8][4] = {};
  stream_tiles(
      walk,
      [&](Visit visit, int stage) {
        reader.copy(stages.first(stage), stages.second(stage), warp * kWarpKeys,
                    visit.column() + warp * kWarpKeys, visit.checks().mask);
      },
      [&](Visit visit, int stage) {
        const int key = visit.column();
        const bool with_tables = V::kGeneral && tables.wanted();
        if (!with_tables && visit.is_hidden_from_warp()) return;
        ScoreGradients<V::kGeneral, kM, kKeys / 8> tile;
        add_dot_products<T>(tile.weights, q, stages.first(stage));
        add_dot_products<T>(tile.gradients, d_out, stages.second(stage));
        // The tables take the gradient without the softcap's slope, and this stage as their
        // scratch.
        float slopes[kM][kKeys / 8][4], d_products[kM][kKeys / 8][4];
        for_each(slopes, [](float& slope, int, int) { slope = 1; });
        tile.compute(
            p, s, TilePlace<false>{a.block_mask, head, warp_query, key}, visit.checks(),
            [&](int r, int) { return terms[r]; },
            [&](float slope, int r, int c) { slot(slopes, r, c) = slope; });
        for_each(d_products, [&](float& x, int r, int c) {
          x = slot(tile.gradients, r, c) * slot(slopes, r, c);
        });
        add_weighted_rows<T>(d_q, round_to<T>(d_products), stages.first(stage));
        if constexpr (V::kGeneral) {
          static_assert(kRows * kKeys * sizeof(float) <= tile_bytes(2 * kKeys, V::kDim));
          if (with_tables) tables.add_tile(tile.gradients, key, stages.first(stage).start);
        }
      });

  if constexpr (V::kGeneral) tables.finish();
  if (!a.d_q) return;
  const float scale = p.scale;
  store_rows<T>(rows_of(a.d_q, b, h, warp_row), s.q_extent - warp_query, q, d_q,
                [&](float x, int r) { return finish_gradient(x, scale, is_padding(r), s); });
}

template <class V>
FASTATTN_KERNEL(kShape<V>.threads(), kShape<V>.resident)
query_gradients_kernel(FASTATTN_ARGUMENTS QueryGradients a) {
  if constexpr (V::kExists) {
    constexpr int kRows = kShape<V>.rows;
    const Turns turns(a, kRows);
    const int count = V::kGeneral ? turns.count() : 1;
    FASTATTN_NO_UNROLL
    for (int turn = 0; turn < count; ++turn) {
      const Work work = count == 1 ? TileGrid::of_queries(a.problem, kRows).work(true)
                                   : turns.work(a.problem, kRows, turn);
      if (turn > 0) sync_block();
      query_gradients<V>(a, work.b, work.h, work.first_row);
    }
  }
}

}  // namespace

void launch(const Queue& queue, const QueryGradients& arguments) {
  const Problem& p = arguments.problem;
  with_variant(p, needs_general_variant(p) || arguments.d_bias, [&](auto variant) {
    using V = decltype(variant);
    const Shape shape = query_gradient_shape(V::kDim, V::kGeneral, queue.turing());
    const int blocks = Turns(arguments, shape.rows).blocks(p, shape.rows);
    launch_kernel<query_gradients_kernel<V>>(queue, blocks, shape.threads(),
                                             query_gradient_bytes(shape, V::kDim), arguments);
  });
}

}  // namespace fastattn::gpu
