// The forward kernel. One producer thread feeds tiles of Q, K and V to consumer warpgroups of 64
// queries each. A consumer computes the softmax of one key tile while the tensor cores multiply
// the last tile's weights by V, and the consumers take turns to start their products.
#pragma once

#include "cuda/hopper/hopper.h"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/schedule.cuh"
#include "cuda/hopper/softmax.cuh"
#include "cuda/hopper/tile.cuh"

#ifndef KV_STAGES_64
#define KV_STAGES_64 2
#endif
namespace fastattn::gpu::hopper {

struct ForwardArguments {
  CUtensorMap q, k, v;
  Forward call;
  Schedule schedule;
  float scale, scale_log2;
};

template <class T, int kDim, int kConsumers, int kKeys>
struct ForwardKernel {
  static constexpr int kQueries = kConsumers * kGroupRows;
  static constexpr int kConsumerThreads = kConsumers * kGroupThreads;
  static constexpr int kThreads = kConsumerThreads + kGroupThreads;
  static constexpr int kQueryStages = kKeys * kDim > 128 * 128 ? 1 : 2;
  static constexpr int kKeyStages = kDim == 64 ? KV_STAGES_64 : 2;
  static constexpr int kPaddingBarrier = 1, kFirstTurnBarrier = 2;

  struct Shared {
    Tile<kQueries, kDim> q[kQueryStages];
    Tile<kKeys, kDim> k[kKeyStages], v[kKeyStages];
    Work work[kQueryStages];
    Pipeline<kQueryStages> queries;
    Pipeline<kKeyStages> keys, values;
  };

  static __device__ __forceinline__ void run(const ForwardArguments& a) {
    Shared& shared = aligned_shared<Shared>();
    if (threadIdx.x == 0) {
      shared.queries.init(kConsumerThreads / 32);
      shared.keys.init(kConsumerThreads / 32);
      shared.values.init(kConsumerThreads / 32);
      publish_shared_stores();
    }
    __syncthreads();
    const int group = warpgroup();
    if (group == 0) {
      shrink_registers<kConsumers == 2 ? 40 : 32>();
      if (threadIdx.x == 0) produce(a, shared);
    } else {
      grow_registers<kConsumers == 2 ? 232 : 160>();
      consume(a, shared, group - 1);
    }
  }

  static __device__ __forceinline__ Range key_tiles(const Work& work) {
    return tiles_of<kKeys>(
        work.sequence.keys_seen_by_any(work.first_row, work.first_row + kQueries));
  }

  static __device__ __forceinline__ void produce(const ForwardArguments& a, Shared& shared) {
    const Problem& p = a.call.problem;
    uint32_t query_turn = 0, key_turn = 0;
    for (int index = blockIdx.x; index < a.schedule.size(); index = a.schedule.after(index)) {
      Work work;
      work.first_row = (a.schedule.tiles - 1 - a.schedule.locate(index, work.b, work.h)) * kQueries;
      work.sequence = sequence(p, work.b);
      if (work.first_row >= work.sequence.q_extent) continue;
      const int batch = p.cu_seqlens_q ? 0 : work.b, kv_head = work.h / p.group_size();
      const Range tiles = key_tiles(work);

      const int slot = shared.queries.stage(query_turn);
      shared.queries.wait_until_drained(query_turn);
      shared.work[slot] = work;
      shared.q[slot].load(a.q, work.sequence.q_start + work.first_row, work.h, batch,
                          shared.queries.announce(query_turn++, sizeof(shared.q[0])));

      const auto load = [&](auto& pipeline, auto& buffers, const CUtensorMap& map, int tile,
                            uint32_t turn) {
        pipeline.wait_until_drained(turn);
        buffers[pipeline.stage(turn)].load(map, work.sequence.k_start + tile * kKeys, kv_head,
                                           batch, pipeline.announce(turn, sizeof(buffers[0])));
      };
      // Keys run one tile ahead of values, as the consumers need them.
      if (!tiles.empty()) load(shared.keys, shared.k, a.k, tiles.end - 1, key_turn);
#pragma unroll 1
      for (int tile = tiles.end - 1; tile >= tiles.begin; --tile, ++key_turn) {
        if (tile > tiles.begin) load(shared.keys, shared.k, a.k, tile - 1, key_turn + 1);
        load(shared.values, shared.v, a.v, tile, key_turn);
      }
    }
    shared.queries.wait_until_drained(query_turn);
    shared.work[shared.queries.stage(query_turn)].b = -1;
    shared.queries.announce(query_turn, 0);
  }

  static __device__ __forceinline__ void consume(const ForwardArguments& a, Shared& shared,
                                                 int group) {
    if (group == kConsumers - 1) pass_turn(group);
    uint32_t key_turn = 0;
    for (uint32_t query_turn = 0;; ++query_turn) {
      shared.queries.wait_until_filled(query_turn);
      const Work work = shared.work[shared.queries.stage(query_turn)];
      if (work.b < 0) return;
      float out[kDim / 8][4] = {};
      OnlineSoftmax softmax;
      attend(a, shared, work, group, query_turn, key_turn, softmax, out);
      write(a, work, work.first_row + group * kGroupRows, softmax, out);
    }
  }

  // Goes through the key tiles from the last, which alone can hold padding.
  static __device__ __forceinline__ void attend(const ForwardArguments& a, Shared& shared,
                                                const Work& work, int group, uint32_t query_turn,
                                                uint32_t& turn, OnlineSoftmax& softmax,
                                                float (&out)[kDim / 8][4]) {
    const Sequence& s = work.sequence;
    const Range tiles = key_tiles(work);
    if (tiles.empty()) return shared.queries.release(query_turn);
    const int first_row = work.first_row + group * kGroupRows, row = first_row + own_row();
    const Range unmasked = s.keys_seen_by_all(first_row, first_row + kGroupRows);
    const Range visible[2] = {s.keys_seen_by_any(row, row + 1),
                              s.keys_seen_by_any(row + 8, row + 9)};
    auto& q = shared.q[shared.queries.stage(query_turn)];
#ifdef QREG
    uint32_t queries[kDim / 16][4];
    const int lane = threadIdx.x % 32, q_row = threadIdx.x / 32 * 16 - kGroupRows + lane % 16;
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      load_matrices<false>(queries[i], shared_address(q.chunk(q_row, i * 16 + lane / 16 * 8)));
    }
#endif
    float scores[kKeys / 8][4], rescale[2];
    uint32_t weights[kKeys / 16][4];

    const auto start_scores = [&](uint32_t turn) {
#ifdef QREG
      start_a_bt<T>(scores, queries, shared.k[shared.keys.stage(turn)]);
#else
      start_a_bt<T>(scores, q, group * kGroupRows, shared.k[shared.keys.stage(turn)]);
#endif
    };
    const auto start_output = [&](uint32_t turn) {
      shared.values.wait_until_filled(turn);
      start_add_a_b<T>(out, weights, shared.v[shared.values.stage(turn)]);
    };
    const auto weigh = [&](int first_key) {
      if (first_key < unmasked.begin || first_key + kKeys > unmasked.end) {
        hide_outside(scores, 0, visible[0], first_key);
        hide_outside(scores, 1, visible[1], first_key);
      }
      softmax.update(scores, a.scale_log2, rescale);
    };

    int first_key = (tiles.end - 1) * kKeys;
    shared.keys.wait_until_filled(turn);
    start_scores(turn);
    wait_for<0>(scores);
    shared.keys.release(turn);
    weigh(first_key);
    to_operand<T>(weights, scores);
    if (s.k_length < first_key + kKeys && s.k_start + s.k_length < a.call.problem.v.size[2]) {
      shared.values.wait_until_filled(turn);
      shared.v[shared.values.stage(turn)].clear_from(
          s.k_length - first_key, threadIdx.x - kGroupThreads, kConsumerThreads);
      sync_at(kPaddingBarrier, kConsumerThreads);
    }

#pragma unroll 1
    for (first_key -= kKeys; first_key >= tiles.begin * kKeys; first_key -= kKeys, ++turn) {
      shared.keys.wait_until_filled(turn + 1);
#ifndef NO_TURNS
      sync_at(kFirstTurnBarrier + group, 2 * kGroupThreads);
#endif
      start_scores(turn + 1);
#ifdef RESCALE_EARLY
      scale_rows(out, rescale);
#endif
      start_output(turn);
      pass_turn(group);
      wait_for<1>(scores);
      shared.keys.release(turn + 1);
      weigh(first_key);
#ifndef HOIST
      // Returns at once. Its loop keeps ptxas from moving the wait below ahead of the softmax.
      shared.values.wait_until_filled(turn);
#endif
      wait_for<0>(out);
      shared.values.release(turn);
      to_operand<T>(weights, scores);
#ifndef RESCALE_EARLY
#ifdef SKIP
      if (__any_sync(~0u, rescale[0] != 1 || rescale[1] != 1))
#endif
      scale_rows(out, rescale);
#endif
    }
    shared.queries.release(query_turn);
#ifdef RESCALE_EARLY
    scale_rows(out, rescale);
#endif
    start_output(turn);
    wait_for<0>(out);
    shared.values.release(turn++);
  }

  static __device__ __forceinline__ void pass_turn(int group) {
#ifndef NO_TURNS
    arrive_at(kFirstTurnBarrier + (group + 1 == kConsumers ? 0 : group + 1), 2 * kGroupThreads);
#endif
  }

  static __device__ __forceinline__ void write(const ForwardArguments& a, const Work& work,
                                               int first_row, const OnlineSoftmax& softmax,
                                               const float (&out)[kDim / 8][4]) {
    const Sequence& s = work.sequence;
    const View &sinks = a.call.problem.sinks, &stats = a.call.stats;
    const float sink = sinks ? *sinks.at<float>(0, work.h, 0) : -INFINITY;
    float factor[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row + own_row() + 8 * r;
      const OnlineSoftmax::Row result = softmax.finish(r, row >= s.q_length, a.scale, sink);
      factor[r] = result.factor;
      if (stats && row < s.q_extent && threadIdx.x % 4 < 2) {
        const float value = threadIdx.x % 2 ? result.log_sum : result.max;
        *stats.at<float>(threadIdx.x % 2, work.b, work.h, s.q_start + row) = s.valid ? value : NAN;
      }
    }
    query_rows<T>(a.call.out, s, work.b, work.h).store(out, factor, first_row);
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    hopper_forward(const __grid_constant__ ForwardArguments arguments) {
  Kernel::run(arguments);
}

}  // namespace fastattn::gpu::hopper
