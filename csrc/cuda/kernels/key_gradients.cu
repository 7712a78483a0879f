// The gradients of k and v. A block keeps a tile of keys and streams past it the queries of every
// head that uses them. Its scores are transposed, which makes them left operands as they stand.
#include "cuda/launch/grid.cuh"
#include "cuda/scores/score_gradients.cuh"
#include "cuda/scores/skipping.cuh"
#include "cuda/tiles/keys.cuh"
#include "cuda/tiles/products.cuh"

namespace fastattn::gpu {
namespace {

template <class V>
constexpr Shape kShape = key_gradient_shape(V::kDim, V::kGeneral, kTuring);

template <class V>
FASTATTN_DEVICE void key_gradients(const KeyGradients& a) {
  using T = typename V::Type;
  constexpr Shape shape = kShape<V>;
  constexpr int kKeys = shape.rows, kQueries = shape.columns, kWarpKeys = shape.warp_rows();
  constexpr int kM = kWarpKeys / 16, kWidth = V::kDim / shape.parts;
  constexpr int kCopiedKeys = kKeys / shape.warps, kCopiedQueries = kQueries / shape.warps;
  const Problem& p = a.problem;

  const Work work = TileGrid::of_keys(p, kKeys).work(false);
  const int b = work.b, kv_head = work.h, first_key = work.first_row;
  const Sequence s = sequence(p, b);
  if (first_key >= s.k_extent) return;

  const int warp = warp_index(), tile_row = warp / shape.parts * kWarpKeys;
  const int warp_key = first_key + tile_row, first_column = warp % shape.parts * kWidth;
  const Tile<V::kDim> k{shared_memory()}, v = k.from(kKeys);
  const Stages<V::kDim, kQueries> stages{v.from(kKeys)};
  const auto staged_terms = [&](int stage, int query) {
    return stages.end() + (stage * kQueries + query) * int(sizeof(RowTerms));
  };
  copy_keys<kCopiedKeys, V::kGeneral>(k, v, warp * kCopiedKeys, p, s, b, kv_head,
                                      first_key + warp * kCopiedKeys);

  const WarpSight<true> sight(s, warp_key, kWarpKeys);
  float d_k[kM][kWidth / 8][4] = {}, d_v[kM][kWidth / 8][4] = {};
  const int group = p.group_size();
  FASTATTN_NO_UNROLL
  for (int h = kv_head * group; h < (kv_head + 1) * group; ++h) {
    const Head head = read_head(p, b, h);
    const TileWalk<V::kGeneral, true> walk(a.cells, s, b, h, first_key, kKeys, kQueries);
    stream_tiles(
        walk,
        [&](int query, int stage) {
          const int row = warp * kCopiedQueries, first = s.q_start + query;
          const uint32_t present = first_rows(s.q_length - query - row);
          copy_rows<kCopiedQueries>(stages.first(stage), row, rows_of(p.q, b, h, first + row),
                                    present);
          copy_rows<kCopiedQueries>(stages.second(stage), row, rows_of(a.d_out, b, h, first + row),
                                    present);
          if (const int i = thread_index(); i < kQueries) {
            copy_async(staged_terms(stage, i), a.terms + row_number(p, b, h, first + i),
                       query + i < s.q_length);
          }
        },
        [&](int query, int stage) {
          if (sight.misses(query, kQueries)) return;
          const Reads reads = walk.reads(query);
          const Tile<V::kDim> q = stages.first(stage), d_out = stages.second(stage);
          ScoreGradients<V::kGeneral, kM, kQueries / 8> tile;
          add_dot_products<T>(tile.weights, k.from(tile_row), q);
          add_dot_products<T>(tile.gradients, v.from(tile_row), d_out);
          tile.compute(
              p, s, TilePlace<true>{head, warp_key, query}, reads, sight.covers(query, kQueries),
              [&](int, int c) {
                return load_shared<RowTerms>(staged_terms(stage, lane_column() + slot_column(c)));
              });
          tile.pass_softcap();
          add_weighted_rows<T>(d_v, tile.weights, d_out.from(0, first_column));
          add_weighted_rows<T>(d_k, tile.gradients, q.from(0, first_column));
        });
  }

  const auto store = [&](const View& gradient, Tile<V::kDim> scratch, auto& sums, float factor) {
    if (!gradient) return;
    Rows target = rows_of(gradient, b, kv_head, s.k_start + warp_key);
    target.first += first_column;
    target.width -= first_column;
    store_rows<T>(target, s.k_extent - warp_key, scratch.from(tile_row, first_column), sums,
                  [&](float x, int r) {
                    const int key = warp_key + lane_row() + slot_row(r);
                    return finish_gradient(x, factor, key >= s.k_length, s);
                  });
  };
  store(a.d_k, k, d_k, p.scale);
  store(a.d_v, v, d_v, p.keep_scale);
}

template <class V>
FASTATTN_KERNEL(kShape<V>.threads(), kShape<V>.resident)
key_gradients_kernel(FASTATTN_ARGUMENTS KeyGradients arguments) {
  if constexpr (V::kExists) key_gradients<V>(arguments);
}

}  // namespace

void launch(const Queue& queue, const KeyGradients& arguments) {
  const Problem& p = arguments.problem;
  with_variant(p, [&](auto variant) {
    using V = decltype(variant);
    const Shape shape = key_gradient_shape(V::kDim, V::kGeneral, queue.turing());
    const int blocks = TileGrid::of_keys(p, shape.rows).blocks();
    launch_kernel<key_gradients_kernel<V>>(queue, blocks, shape.threads(),
                                           key_gradient_bytes(shape, V::kDim), arguments);
  });
}

}  // namespace fastattn::gpu
