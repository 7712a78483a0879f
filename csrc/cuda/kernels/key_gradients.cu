// The gradients of k and v. A block keeps a tile of keys and streams past it the queries of every
// head that uses them. Its scores are transposed, which makes them left operands as they stand.
//
// Given `d_q_sums`, it also adds each tile's share of the gradient of q to them with atomics, as
// FlashAttention-2 does. The whole backward pass then takes five matrix products in place of seven.
#include "cuda/launch/grid.cuh"
#include "cuda/scores/score_gradients.cuh"
#include "cuda/scores/tile_walk.cuh"
#include "cuda/tiles/keys.cuh"
#include "cuda/tiles/products.cuh"
#include "cuda/tiles/query_sums.cuh"

namespace fastattn::gpu {
namespace {

template <class V>
constexpr Shape kShape = key_gradient_shape(V::kDim, V::kGeneral, kTuring);

// A warp's rows of v, as a left operand. Where it keeps them in registers, it has copied them
// itself.
template <class V>
FASTATTN_DEVICE auto values_operand(Tile<V::kDim> rows) {
  if constexpr (kShape<V>.holds_values) {
    static_assert(kShape<V>.warp_rows() == 16 && kShape<V>.parts == 1);
    commit_copies();
    wait_for_copies<0>();
    sync_warp();
    return HeldRows<V::kDim>(rows);
  } else {
    return rows;
  }
}

// One warp's part of a tile's gradient of q: 16 queries, and a share of the head dim.
template <class V>
class QueryGradientPart {
 public:
  FASTATTN_DEVICE QueryGradientPart(const KeyGradients& a, const Sequence& s, unsigned warp,
                                    int64_t first_row)
      : query_(warp / kParts * 16),
        chunk_(warp % kParts * kChunks),
        rows_(opaque(chunk_ * kChunkElements < a.problem.head_dim ? s.q_length - query_ : 0)),
        sums_(a.d_q_sums, first_row + query_, chunk_) {}

  // Adds d_scores^T k, over all the block's keys, for the tile that starts at `first_query`.
  template <int kQueries>
  FASTATTN_DEVICE void add(int first_query, Tile<kQueries> d_scores, Tile<V::kDim> k) const {
    float d_q[1][kChunks][4] = {};
    add_transposed_product<typename V::Type, kShape<V>.rows>(d_q, d_scores, query_ / kChunkElements,
                                                             k, chunk_);
    sums_.add(first_query, rows_ - first_query, d_q);
  }

 private:
  static constexpr int kParts = kShape<V>.warps / (kShape<V>.columns / 16);
  static constexpr int kChunks = Tile<V::kDim>::kChunks / kParts;
  static_assert(kChunks * kParts * kChunkElements == V::kDim);

  int query_, chunk_;
  int rows_;  // to add to, from query_ on: none where the warp's columns are all padding
  QuerySums<V::kDim> sums_;
};

template <class V>
FASTATTN_DEVICE void key_gradients(const KeyGradients& a) {
  using T = typename V::Type;
  constexpr Shape shape = kShape<V>;
  constexpr int kKeys = shape.rows, kQueries = shape.columns, kWarpKeys = shape.warp_rows();
  constexpr int kM = kWarpKeys / 16, kWidth = V::kDim / shape.parts;
  constexpr int kCopiedKeys = kKeys / shape.warps, kCopiedQueries = kQueries / shape.warps;
  using TileGradients = ScoreGradients<V::kGeneral, kM, kQueries / 8>;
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
  const Tile<kQueries> d_scores{shape.holds_values ? v.start : staged_terms(2, 0)};
  KeyReader<kCopiedKeys, false>(p, s, b, kv_head)
      .copy(k, v, warp * kCopiedKeys, first_key + warp * kCopiedKeys, true);
  const auto values = values_operand<V>(v.from(tile_row));

  float d_k[kM][kWidth / 8][4] = {}, d_v[kM][kWidth / 8][4] = {};
  const bool with_d_q = shape.can_add_query_gradients() && a.d_q_sums;
  const auto share_d_scores = [&](const Operands<kM, kQueries / 16>& gradients) {
    if (with_d_q && first_column == 0) store_tile(d_scores, tile_row, gradients);
  };
  const int group = p.group_size(), copied_row = warp * kCopiedQueries;
  FASTATTN_NO_UNROLL
  for (int h = kv_head * group; h < (kv_head + 1) * group; ++h) {
    const Head head = read_head(p, b, h);
    const int64_t first_row = row_number(p, b, h, s.q_start);
    const RowReader<kCopiedQueries> q_reader(p.q, b, h, s.q_start + copied_row);
    const RowReader<kCopiedQueries> d_out_reader(a.d_out, b, h, s.q_start + copied_row);
    const QueryGradientPart<V> d_q(a, s, warp, first_row);

    const auto load = [&](Visit visit, int stage) {
      const unsigned query = visit.column();
      const int count = s.q_length - query;
      q_reader.copy_first(stages.first(stage), copied_row, query, count - copied_row);
      d_out_reader.copy_first(stages.second(stage), copied_row, query, count - copied_row);
      if (const int i = thread_index(); i < kQueries) {
        copy_async(staged_terms(stage, i), a.terms + first_row + (query + i), i < count);
      }
    };

    const auto compute = [&](Visit visit, int stage) {
      const int query = visit.column();
      if (visit.is_hidden_from_warp()) {
        share_d_scores({});
      } else {
        const Tile<V::kDim> q = stages.first(stage), d_out = stages.second(stage);
        TileGradients tile;
        add_dot_products<T>(tile.weights, k.from(tile_row), q);
        add_dot_products<T>(tile.gradients, values, d_out);
        const TilePlace<true> place{a.block_mask, head, warp_key, query};
        const auto terms_of = [&](int, int c) {
          return load_shared<RowTerms>(staged_terms(stage, lane_column() + slot_column(c)));
        };
        tile.compute(p, s, place, visit.checks(), terms_of,
                     [&](float slope, int r, int c) { slot(tile.gradients, r, c) *= slope; });
        const auto weights = round_to<T>(tile.weights), gradients = round_to<T>(tile.gradients);
        share_d_scores(gradients);
        add_weighted_rows<T>(d_v, weights, d_out.from(0, first_column));
        add_weighted_rows<T>(d_k, gradients, q.from(0, first_column));
      }
      if constexpr (kShape<V>.can_add_query_gradients()) {
        if (!with_d_q) return;
        sync_block();  // d_scores is complete; the loop's own barrier guards its next writing
        d_q.add(query, d_scores, k);
      }
    };

    TileWalk<true> walk(a.block_mask, s, b, h, first_key, shape);
    stream_tiles(walk, load, compute);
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
  with_variant(p, needs_general_variant(p), [&](auto variant) {
    using V = decltype(variant);
    const Shape shape = key_gradient_shape(V::kDim, V::kGeneral, queue.turing());
    const int blocks = TileGrid::of_keys(p, shape.rows).blocks();
    launch_kernel<key_gradients_kernel<V>>(queue, blocks, shape.threads(),
                                           key_gradient_bytes(shape, V::kDim), arguments);
  });
}

}  // namespace fastattn::gpu
