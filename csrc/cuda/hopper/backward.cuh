// The backward kernel. A block holds 128 keys, 64 for each of two consumer warpgroups, and goes
// through the query tiles that see them, for every head of their group. Scores are transposed,
// keys by queries, so that dK and dV stay in registers. dQ is summed atomically in fp32.
#pragma once

#include "cuda/hopper/backward_rows.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/schedule.cuh"

#ifndef ORDER
#define ORDER 0
#endif
#ifndef QST
#define QST 2
#endif
namespace fastattn::gpu::hopper {

template <int kDim>
struct BackwardArguments {
  CUtensorMap q, k, v, d_out;
  Problem problem;
  View d_k, d_v;
  Workspace<kDim> workspace;
  Schedule schedule;
  float scale, scale_log2;
};

template <class T, int kDim>
struct BackwardKernel {
  using Arguments = BackwardArguments<kDim>;
  static constexpr int kKeys = 2 * kGroupRows, kQueries = kBackwardQueries<kDim>;
  static constexpr int kConsumerThreads = 2 * kGroupThreads;
  static constexpr int kThreads = kConsumerThreads + kGroupThreads;
  static constexpr int kQueryStages = QST;
#ifdef RED
  static constexpr int kKeyStages = kDim == 64 && QST == 2 ? 2 : 1;
#else
  static constexpr int kKeyStages = 1;
#endif
  static constexpr int kConsumerBarrier = 1;

  struct Shared {
    Tile<kKeys, kDim> k[kKeyStages], v[kKeyStages];
    Tile<kQueries, kDim> q[kQueryStages], d_out[kQueryStages];
    // Two, so that one warpgroup can write the next while the other still reads the last.
    Tile<kKeys, kQueries> d_scores[2];
#ifndef RED
    QuerySums d_q;
#endif
    RowTerms<kQueries> terms[kQueryStages];
    Work work[kKeyStages];
    Pipeline<kKeyStages> keys;
    Pipeline<kQueryStages> queries;
  };

  static __device__ __forceinline__ void run(const Arguments& a) {
    Shared& shared = aligned_shared<Shared>();
    if (threadIdx.x == 0) {
      shared.keys.init(kConsumerThreads / 32);
      shared.queries.init(kConsumerThreads / 32);
      publish_shared_stores();
    }
    __syncthreads();
    const int group = warpgroup();
    if (group == 0) {
      shrink_registers<24>();
      if (threadIdx.x == 0) produce(a, shared);
    } else {
      grow_registers<240>();
      consume(a, shared, group - 1);
    }
  }

  static __device__ __forceinline__ Range query_tiles(const Work& work) {
    return tiles_of<kQueries>(
        work.sequence.queries_seeing_any(work.first_row, work.first_row + kKeys));
  }

  static __device__ __forceinline__ void produce(const Arguments& a, Shared& shared) {
    const Problem& p = a.problem;
    uint32_t key_turn = 0, turn = 0;
    for (int index = blockIdx.x; index < a.schedule.size(); index = a.schedule.after(index)) {
      Work work;
      work.first_row = a.schedule.locate(index, work.b, work.h) * kKeys;
      work.sequence = sequence(p, work.b);
      if (work.first_row >= work.sequence.k_extent) continue;
      const int batch = p.cu_seqlens_q ? 0 : work.b, q_start = work.sequence.q_start;
      const Range tiles = query_tiles(work);

      const int slot = shared.keys.stage(key_turn);
      shared.keys.wait_until_drained(key_turn);
      shared.work[slot] = work;
      Barrier& keys_in = shared.keys.announce(key_turn++, 2 * sizeof(shared.k[0]));
      shared.k[slot].load(a.k, work.sequence.k_start + work.first_row, work.h, batch, keys_in);
      shared.v[slot].load(a.v, work.sequence.k_start + work.first_row, work.h, batch, keys_in);

#pragma unroll 1
      for (int h = work.h * p.group_size(); h < (work.h + 1) * p.group_size(); ++h) {
        const auto* terms = a.workspace.terms + a.workspace.first_tile(p, q_start, work.b, h);
#pragma unroll 1
        for (int tile = tiles.begin; tile < tiles.end; ++tile, ++turn) {
          const int stage = shared.queries.stage(turn);
          shared.queries.wait_until_drained(turn);
          Barrier& in = shared.queries.announce(turn, 2 * sizeof(shared.q[0]) + sizeof(*terms));
          shared.q[stage].load(a.q, q_start + tile * kQueries, h, batch, in);
          shared.d_out[stage].load(a.d_out, q_start + tile * kQueries, h, batch, in);
          copy_bytes(&shared.terms[stage], terms + tile, sizeof(*terms), in);
        }
      }
    }
    shared.keys.wait_until_drained(key_turn);
    shared.work[shared.keys.stage(key_turn)].b = -1;
    shared.keys.announce(key_turn, 0);
  }

  static __device__ __forceinline__ void consume(const Arguments& a, Shared& shared, int group) {
    const Problem& p = a.problem;
    uint32_t turn = 0;
    for (uint32_t key_turn = 0;; ++key_turn) {
      shared.keys.wait_until_filled(key_turn);
      const int slot = shared.keys.stage(key_turn);
      const Work& work = shared.work[slot];
      if (work.b < 0) return wait_until_added_bytes_are_read();
      const Sequence& s = work.sequence;
      const Range tiles = query_tiles(work);
      const int first_key = work.first_row + group * kGroupRows;
      const Range unmasked = first_key + kGroupRows > s.k_length
                                 ? Range{0, 0}
                                 : s.queries_seeing_all(first_key, first_key + kGroupRows);
      if (s.k_length < work.first_row + kKeys && s.k_start + s.k_length < p.k.size[2] &&
          !tiles.empty()) {
        clear_padding(shared.k[slot], shared.v[slot], s.k_length - work.first_row);
      }

      float d_k[kDim / 8][4] = {}, d_v[kDim / 8][4] = {};
#pragma unroll 1
      for (int h = work.h * p.group_size(); h < (work.h + 1) * p.group_size(); ++h) {
        QuerySums* sums = a.workspace.sums + a.workspace.first_tile(p, s.q_start, work.b, h);
#pragma unroll 1
        for (int tile = tiles.begin; tile < tiles.end; ++tile, ++turn) {
          const int first_query = tile * kQueries;
          const bool masked = first_query < unmasked.begin || first_query + kQueries > unmasked.end;
          step(a, shared, slot, group, turn, first_query, masked, sums[tile], d_k, d_v);
        }
      }
      const Destination<T> d_k_rows = key_rows<T>(a.d_k, s, work.b, work.h);
      const Destination<T> d_v_rows = key_rows<T>(a.d_v, s, work.b, work.h);
      shared.keys.release(key_turn);
      d_k_rows.store(d_k, {a.scale, a.scale}, first_key);
      d_v_rows.store(d_v, {1.f, 1.f}, first_key);
    }
  }

  // One query tile: five products, ordered so that each stretch of arithmetic runs beside one.
  static __device__ __forceinline__ void step(const Arguments& a, Shared& shared, int slot,
                                              int group, uint32_t turn, int first_query,
                                              bool masked, QuerySums& sums,
                                              float (&d_k)[kDim / 8][4],
                                              float (&d_v)[kDim / 8][4]) {
    const int stage = shared.queries.stage(turn);
    const Work& work = shared.work[slot];
    const RowTerms<kQueries>& terms = shared.terms[stage];
    shared.queries.wait_until_filled(turn);
    if (masked) {
      const Sequence& s = work.sequence;
      if (s.q_length < first_query + kQueries && s.q_start + s.q_length < a.problem.q.size[2]) {
        clear_padding(shared.q[stage], shared.d_out[stage], s.q_length - first_query);
      }
    }
    float scores[kQueries / 8][4], d_scores[kQueries / 8][4], d_q[kPanelWidth / 8][4];
    uint32_t weights[kQueries / 16][4], rounded_d_scores[kQueries / 16][4];

    start_a_bt<T>(scores, shared.k[slot], group * kGroupRows, shared.q[stage]);
    start_a_bt<T>(d_scores, shared.v[slot], group * kGroupRows, shared.d_out[stage]);
    const bool shifted = terms.any_shift;
    wait_for<1>(scores);
    if (masked) {
      const int key = work.first_row + group * kGroupRows + own_row();
      hide_outside(scores, 0, work.sequence.queries_seeing_any(key, key + 1), first_query);
      hide_outside(scores, 1, work.sequence.queries_seeing_any(key + 8, key + 9), first_query);
    }
    if (shifted) {
      by_column(scores, terms.shift,
                [&](float& s, float shift, int, int) { s = __fmul_rn(s, a.scale) - shift; });
    }
    const float c = shifted ? kLog2e : a.scale_log2;
    by_column(scores, terms.lse,
              [&](float& s, float lse, int, int) { s = fast_exp2(fmaf(s, c, -lse)); });
#if ORDER == 0 || ORDER == 2
    to_operand<T>(weights, scores);
    start_add_a_b<T>(d_v, weights, shared.d_out[stage]);
    wait_for<1>(d_scores);
#else
    wait_for<0>(d_scores);
#endif
    by_column(d_scores, terms.delta,
              [&](float& d, float delta, int i, int e) { d = scores[i][e] * (d - delta); });
    to_operand<T>(rounded_d_scores, d_scores);
#if ORDER == 1 || ORDER == 3
    to_operand<T>(weights, scores);
    start_add_a_b<T>(d_v, weights, shared.d_out[stage]);
#endif
#if ORDER >= 2
    start_add_a_b<T>(d_k, rounded_d_scores, shared.q[stage]);
#endif
    auto& exchange = shared.d_scores[turn % 2];
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 - kGroupRows + lane % 16;
#pragma unroll
    for (int i = 0; i < kQueries / 16; ++i) {
      store_matrices(exchange.chunk(row, i * 16 + lane / 16 * 8), rounded_d_scores[i]);
    }
    publish_shared_stores();
#if STAGGER
    if (group == 1) arrive_at(2, kConsumerThreads);
    sync_at(2 + group, kConsumerThreads);
#else
    sync_at(kConsumerBarrier, kConsumerThreads);
#endif

    start_at_b<T>(d_q, exchange, kDim == 64 ? group : 0, shared.k[slot], kDim == 64 ? 0 : group);
#if STAGGER == 2
    if (group == 0) arrive_at(3, kConsumerThreads);
#endif
#if ORDER < 2
    start_add_a_b<T>(d_k, rounded_d_scores, shared.q[stage]);
#if STAGGER == 1
    if (group == 0) arrive_at(3, kConsumerThreads);
#endif
    wait_for<1>(d_q);
    add_to(sums, d_q, shared);
    wait_for<0>(d_k);
    wait_for<0>(d_v);
    shared.queries.release(turn);
#else
    wait_for<1>(d_k);
    wait_for<1>(d_v);
    shared.queries.release(turn);
    wait_for<0>(d_q);
    add_to(sums, d_q, shared);
#endif
  }

  // Calls `change` on each accumulator with its query's term.
  template <class Change>
  static __device__ __forceinline__ void by_column(float (&values)[kQueries / 8][4],
                                                   const float* terms, Change change) {
#pragma unroll
    for (int i = 0; i < kQueries / 8; ++i) {
      const float2 pair = *reinterpret_cast<const float2*>(terms + i * 8 + lane_column());
#pragma unroll
      for (int e = 0; e < 4; ++e) change(values[i][e], e % 2 ? pair.y : pair.x, i, e);
    }
  }

  template <class AnyTile>
  static __device__ __forceinline__ void clear_padding(AnyTile& first, AnyTile& second, int from) {
    first.clear_from(from, threadIdx.x - kGroupThreads, kConsumerThreads);
    second.clear_from(from, threadIdx.x - kGroupThreads, kConsumerThreads);
    sync_at(kConsumerBarrier, kConsumerThreads);
  }

  static __device__ __forceinline__ void add_to(QuerySums& sums,
                                                const float (&d_q)[kPanelWidth / 8][4],
                                                Shared& shared) {
    const int warp = threadIdx.x / 32 - 4, lane = threadIdx.x % 32;
#ifdef RED
#pragma unroll
    for (int i = 0; i < kPanelWidth / 8; ++i) {
      asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(&sums.values[warp][i][lane]),
                   "f"(d_q[i][0]), "f"(d_q[i][1]), "f"(d_q[i][2]), "f"(d_q[i][3]));
    }
#else
    auto& staged = shared.d_q.values[warp];
    wait_until_added_bytes_are_read();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPanelWidth / 8; ++i) {
      staged[i][lane] = {d_q[i][0], d_q[i][1], d_q[i][2], d_q[i][3]};
    }
    publish_shared_stores();
    __syncwarp();
    if (lane == 0) add_bytes(sums.values[warp], staged, sizeof(staged));
#endif
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    hopper_backward(const __grid_constant__ typename Kernel::Arguments arguments) {
  Kernel::run(arguments);
}

}  // namespace fastattn::gpu::hopper
