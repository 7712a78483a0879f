// The gradient of q, and with it those of the two bias tables. A block keeps a tile of one head's
// queries and streams the keys past it, so no other block adds to its rows of the gradient.
#include "cuda/launch/grid.cuh"
#include "cuda/scores/score_gradients.cuh"
#include "cuda/scores/skipping.cuh"
#include "cuda/scores/table_gradients.cuh"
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
      return a.deterministic && (a.d_bias.size[axis] == 1 || a.d_relative_bias.size[axis] == 1);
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
  const uint32_t present = first_rows(s.q_length - warp_query);
  copy_rows<kWarpRows>(q, 0, rows_of(p.q, b, h, warp_row), present);
  copy_rows<kWarpRows>(d_out, 0, rows_of(a.d_out, b, h, warp_row), present);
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
  const TileWalk<V::kGeneral, false> walk(a.cells, s, b, h, first_query, kRows, kKeys);
  const WarpSight<false> sight(s, warp_query, kWarpRows);
  TableGradients<kRows, kKeys, shape.warps> tables(a, s, b, h, first_query);
  float d_q[kM][V::kDim / 8][4] = {};
  stream_tiles(
      walk,
      [&](int key, int stage) {
        copy_keys<kWarpKeys, V::kGeneral>(stages.first(stage), stages.second(stage),
                                          warp * kWarpKeys, p, s, b, kv_head,
                                          key + warp * kWarpKeys);
      },
      [&](int key, int stage) {
        const bool with_tables = V::kGeneral && tables.wanted();
        if (!with_tables && sight.misses(key, kKeys)) return;
        const Reads reads = walk.reads(key);
        ScoreGradients<V::kGeneral, kM, kKeys / 8> tile;
        add_dot_products<T>(tile.weights, q, stages.first(stage));
        add_dot_products<T>(tile.gradients, d_out, stages.second(stage));
        tile.compute(p, s, TilePlace<false>{head, warp_query, key}, reads, sight.covers(key, kKeys),
                     [&](int r, int) { return terms[r]; });
        // The tables take the gradient from before the softcap, and this stage as their scratch.
        auto before_softcap = tile;
        tile.pass_softcap();
        add_weighted_rows<T>(d_q, tile.gradients, stages.first(stage));
        if constexpr (V::kGeneral) {
          static_assert(kRows * kKeys * sizeof(float) <= tile_bytes(2 * kKeys, V::kDim));
          if (with_tables)
            tables.add_tile(before_softcap.gradients, key, stages.first(stage).start);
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
  with_variant(p, [&](auto variant) {
    using V = decltype(variant);
    const Shape shape = query_gradient_shape(V::kDim, V::kGeneral, queue.turing());
    const int blocks = Turns(arguments, shape.rows).blocks(p, shape.rows);
    launch_kernel<query_gradients_kernel<V>>(queue, blocks, shape.threads(),
                                             query_gradient_bytes(shape, V::kDim), arguments);
  });
}

}  // namespace fastattn::gpu
