// The forward pass for few queries, where only the speed of reading the cache matters.
//
// The 16 rows of a product are the queries of all the heads that share a key head, so the cache is
// read once. The keys are split among blocks and again among warps. Each warp runs its own
// pipeline, with no barrier; their results are merged in the block, then by a second kernel.
#include "cuda/launch/dispatch.cuh"
#include "cuda/scores/running_attention.cuh"
#include "cuda/tiles/keys.cuh"

namespace fastattn::gpu {
namespace {

constexpr int kMergeThreads = 128;

// Four columns of one row's attention over some of the keys, not yet normalised.
struct Partial {
  float max = -kInfinity, sum = 0;
  FourFloats out = {};

  // Merges another partial result, whose max and sum are the first two of `stats`.
  FASTATTN_DEVICE void absorb(const FourFloats& stats, const FourFloats& other) {
    const float top = fmaxf(max, stats.x[0]), shift = shift_for(top);
    const float ours = fast_exp(max - shift), theirs = fast_exp(stats.x[0] - shift);
    max = top;
    sum = sum * ours + stats.x[1] * theirs;
    FASTATTN_UNROLL
    for (int c = 0; c < 4; ++c) out.x[c] = out.x[c] * ours + other.x[c] * theirs;
  }
};

struct alignas(8) FourElements {
  uint32_t low, high;
};

// Writes columns [4 quad, 4 quad + 4) of query i, once `total` holds all its keys.
template <class T>
FASTATTN_DEVICE void finish(const Decode& a, const Sequence& s, int b, int h, int i, int quad,
                            const Partial& total) {
  const Problem& p = a.problem;
  const RowEnd end = finish_row(p, h, s.valid, total.max, total.sum);
  const float* x = total.out.x;
  store_global(reinterpret_cast<FourElements*>(a.out.at<Element>(b, h, s.q_start + i)) + quad,
               FourElements{pack<T>(end.normalise(x[0]), end.normalise(x[1])),
                            pack<T>(end.normalise(x[2]), end.normalise(x[3]))});
  if (a.stats && quad == 0) store_stats(p, a.stats, row_number(p, b, h, s.q_start + i), end);
}

// One split's result for one query: its stats, then its columns.
FASTATTN_DEVICE FourFloats* partial_row(const Decode& a, const Sequence& s, int b, int h, int i,
                                        int split) {
  const int64_t index = row_number(a.problem, b, h, s.q_start + i) * a.splits + split;
  return reinterpret_cast<FourFloats*>(a.partials) + index * (1 + a.problem.value_dim / 4);
}

// The rows of a block: heads move fastest, then queries.
struct GroupRows {
  int first_row, first_head, group;

  FASTATTN_DEVICE int head(int row) const { return first_head + (first_row + row) % group; }
  FASTATTN_DEVICE int query(int row) const { return (first_row + row) / group; }
};

// The place, as scores.cuh defines it, of scores whose rows belong to several heads.
struct GroupPlace {
  Head heads[2];
  int queries[2];
  int first_key;

  FASTATTN_DEVICE const GroupPlace& unhoisted() const { return *this; }
  FASTATTN_DEVICE int column(int c) const { return first_key + lane_column() + slot_column(c); }
  FASTATTN_DEVICE const Head& head(int r) const { return heads[r]; }
  FASTATTN_DEVICE int query(int r, int) const { return queries[r]; }
  FASTATTN_DEVICE int key(int, int c) const { return column(c); }
  FASTATTN_DEVICE Range visible(const Sequence& s, int r) const {
    return s.keys_seen_by_any(queries[r], queries[r] + 1);
  }

  // The caller's block mask for row slot r, from the first key of a tile on.
  FASTATTN_DEVICE uint32_t block_mask_bits(const Problem& p, int r, int tile_key) const {
    // Hoisted out of the main loop, the addresses would take registers that it cannot spare.
    const int b = opaque(heads[r].b), h = opaque(heads[r].h);
    const int i = lesser(opaque(queries[r]), p.max_q - 1);
    return p.mask_word(b, h, i, tile_key & ~31) >> (tile_key & 31);
  }

  // Whether the block mask hides a tile from all the rows. A whole warp calls this.
  FASTATTN_DEVICE bool is_hidden(const Problem& p, int tile_key) const {
    const uint32_t bits = block_mask_bits(p, 0, tile_key) | block_mask_bits(p, 1, tile_key);
    return !ballot(bits & ((1u << kDecodeTile) - 1));
  }

  // Applies the caller's mask directly: so few queries are not worth a scan.
  template <int kN>
  FASTATTN_DEVICE void hide_by_mask(float (&scores)[1][kN][4], const Problem& p) const {
    if (p.mask_cells) {
      const uint32_t bits[] = {block_mask_bits(p, 0, first_key), block_mask_bits(p, 1, first_key)};
      for_each(scores, [&](float& score, int r, int c) {
        if (!(bits[r] >> lane_column() & 1u << slot_column(c))) score = -kInfinity;
      });
      return;
    }
    for_each(scores, [&](float& score, int r, int c) {
      const auto* entry = static_cast<uint8_t*>(p.mask.data) + entry_offset(p, p.mask, *this, r, c);
      if (!load_global(entry)) score = -kInfinity;
    });
  }
};

FASTATTN_INLINE int row_tiles(const Problem& p) {
  return int(ceil_div<int64_t>(int64_t(p.max_q) * p.group_size(), kDecodeTile));
}

// One split's share of the keys that these rows see, in whole tiles.
FASTATTN_DEVICE Range share_of_keys(const Sequence& s, const GroupRows& rows, int split,
                                    int splits) {
  const Range seen = s.keys_seen_by_any(rows.query(0), rows.query(kDecodeTile - 1) + 1);
  if (seen.empty()) return {0, 0};
  const int begin = seen.begin / kDecodeTile * kDecodeTile;
  const int share = ceil_div(ceil_div(seen.end - begin, kDecodeTile), splits) * kDecodeTile;
  return {begin + split * share, lesser(begin + (split + 1) * share, seen.end)};
}

template <int kDim>
FASTATTN_DEVICE void copy_queries(Tile<kDim> tile, const Problem& p, const Sequence& s, int b,
                                  const GroupRows& rows, int threads) {
  constexpr int kChunks = kDim / kChunkElements;
  for (int index = thread_index(); index < kDecodeTile * kChunks; index += threads) {
    const int row = index / kChunks, column = index % kChunks * kChunkElements;
    const int i = rows.query(row);
    copy_async(tile.chunk(row, index % kChunks),
               p.q.at<Element>(b, rows.head(row), s.q_start + i) + column,
               i < s.q_length && column < p.head_dim);
  }
}

// Where a warp leaves its result, in place of its stages: each row's stats, then its columns.
template <int kDim>
struct WarpResults {
  SharedAddress start;

  FASTATTN_DEVICE SharedAddress at(int warp, int row, int index) const {
    return start + warp * tile_bytes(4 * kDecodeTile, kDim) + (row * (kDim + 4) + index) * 4;
  }
};

template <class V>
FASTATTN_DEVICE void decode(const Decode& a) {
  constexpr int kDim = V::kDim, kWarps = decode_warps(kDim, kTuring), kThreads = kWarps * kWarpSize;
  constexpr int kStep = kWarps * kDecodeTile;
  const Problem& p = a.problem;

  int b = block_index();
  const int first_row = take(b, row_tiles(p)) * kDecodeTile;
  const int kv_head = take(b, p.kv_heads), split = take(b, a.splits), warp = warp_index();
  const GroupRows rows{first_row, kv_head * p.group_size(), p.group_size()};
  const Sequence s = sequence_with_pages(p, b, kThreads);
  if (rows.query(0) >= s.q_extent) return;

  const Tile<kDim> q{shared_memory()};
  const Stages<kDim, kDecodeTile> stages{q.from(kDecodeTile * (1 + 4 * warp))};
  const Range keys = share_of_keys(s, rows, split, a.splits);
  const KeyReader<kDecodeTile, true> reader(p, s, b, kv_head);
  const auto prefetch = [&](int key, int stage) {
    if (key < keys.end) reader.copy(stages.first(stage), stages.second(stage), 0, key, true);
    commit_copies();
  };
  copy_queries(q, p, s, b, rows, kThreads);

  GroupPlace place;
  FASTATTN_UNROLL
  for (int r = 0; r < 2; ++r) {
    place.heads[r] = read_head(p, b, rows.head(lane_row() + slot_row(r)));
    place.queries[r] = rows.query(lane_row() + slot_row(r));
  }
  // This warp's first tile, from `key` on, that the block mask does not hide.
  const auto first_visible = [&](int key) {
    FASTATTN_NO_UNROLL
    while (p.mask_cells && key < keys.end && place.is_hidden(p, key)) key += kStep;
    return key;
  };
  int key = first_visible(keys.begin + warp * kDecodeTile), next_key = first_visible(key + kStep);
  prefetch(key, 0);
  prefetch(next_key, 1);

  RunningAttention<V, 1, kDecodeTile> attention(p);
  const Checks checks{.position = true, .mask = p.is_masked(), .bias = bool(p.bias)};
  wait_for_copies<1>();
  sync_block();  // q is everyone's
  FASTATTN_NO_UNROLL
  for (int stage = 0; key < keys.end; stage ^= 1) {
    wait_for_copies<1>();
    sync_warp();
    place.first_key = key;
    attention.step(p, s, place, checks, q, stages.first(stage), stages.second(stage));
    sync_warp();
    key = next_key;
    next_key = first_visible(key + kStep);
    prefetch(next_key, stage);
  }

  const WarpResults<kDim> results{q.from(kDecodeTile).start};
  FASTATTN_UNROLL
  for (int r = 0; r < 2; ++r) {
    const FourFloats stats{attention.softmax.row_max(r), attention.softmax.row_sum(r)};
    if (lane_column() == 0) store_shared(results.at(warp, lane_row() + slot_row(r), 0), stats);
  }
  for_each(attention.out, [&](float x, int r, int c) {
    store_shared(results.at(warp, lane_row() + slot_row(r), 4 + lane_column() + slot_column(c)), x);
  });
  sync_block();

  for (int index = thread_index(); index < kDecodeTile * kDim / 4; index += kThreads) {
    const int row = index / (kDim / 4), quad = index % (kDim / 4);
    const int h = rows.head(row), i = rows.query(row);
    if (i >= s.q_extent) break;
    if (4 * quad >= p.value_dim) continue;
    Partial total;
    FASTATTN_UNROLL
    for (int w = 0; w < kWarps; ++w) {
      total.absorb(load_shared<FourFloats>(results.at(w, row, 0)),
                   load_shared<FourFloats>(results.at(w, row, 4 + 4 * quad)));
    }
    if (a.splits == 1) {
      finish<typename V::Type>(a, s, b, h, i, quad, total);
    } else {
      // The merge does not check pages again, so it learns of a bad one from the sum.
      FourFloats* partial = partial_row(a, s, b, h, i, split);
      if (quad == 0) store_global(partial, FourFloats{total.max, s.valid ? total.sum : kNaN});
      store_global(partial + 1 + quad, total.out);
    }
  }
}

template <class V>
FASTATTN_KERNEL(decode_warps(V::kDim, kTuring) * kWarpSize, kTuring ? 1 : decode_resident(V::kDim))
decode_kernel(FASTATTN_ARGUMENTS Decode arguments) {
  if constexpr (V::kExists) decode<V>(arguments);
}

FASTATTN_INLINE int64_t merge_blocks_per_sequence(const Problem& p) {
  return ceil_div<int64_t>(int64_t(p.heads) * p.max_q * (p.value_dim / 4), kMergeThreads);
}

// A thread merges four columns of one query over the splits.
template <class T>
FASTATTN_KERNEL(kMergeThreads, 1)
merge_kernel(FASTATTN_ARGUMENTS Decode a) {
  const Problem& p = a.problem;
  int b = block_index();
  int h = take(b, int(merge_blocks_per_sequence(p))) * kMergeThreads + thread_index();
  const int quad = take(h, p.value_dim / 4), i = take(h, p.max_q);
  const Sequence s = sequence(p, b);
  if (h >= p.heads || i >= s.q_extent) return;

  // Loads go in batches, or each would wait for the one before.
  constexpr int kBatch = 16;
  Partial total;
  for (int first = 0; first < a.splits; first += kBatch) {
    FourFloats stats[kBatch], outs[kBatch];
    FASTATTN_UNROLL
    for (int n = 0; n < kBatch; ++n) {
      const FourFloats* partial = partial_row(a, s, b, h, i, lesser(first + n, a.splits - 1));
      stats[n] = load_global(partial);
      outs[n] = load_global(partial + 1 + quad);
    }
    FASTATTN_UNROLL
    for (int n = 0; n < kBatch; ++n) {
      if (first + n < a.splits) total.absorb(stats[n], outs[n]);
    }
  }
  finish<T>(a, s, b, h, i, quad, total);
}

}  // namespace

void launch(const Queue& queue, const Decode& arguments) {
  const Problem& p = arguments.problem;
  with_decode_variant(p, [&](auto variant) {
    using V = decltype(variant);
    const int blocks = block_count({p.batch, arguments.splits, p.kv_heads, row_tiles(p)});
    launch_kernel<decode_kernel<V>>(queue, blocks,
                                    decode_warps(V::kDim, queue.turing()) * kWarpSize,
                                    decode_bytes(V::kDim, queue.turing()), arguments);
    if (arguments.splits == 1) return;
    launch_kernel<merge_kernel<typename V::Type>>(
        queue, block_count({p.batch, merge_blocks_per_sequence(p)}), kMergeThreads, 0, arguments);
  });
}

}  // namespace fastattn::gpu
