// A ring of buffers that one producer thread fills and the consumer warps drain.
#pragma once

#include "cuda/hopper/ptx.cuh"

namespace fastattn::gpu::hopper {

// Each side counts its own turns: turn t uses stage t % kStages.
template <int kStages>
struct Pipeline {
  Barrier filled[kStages], drained[kStages];

  static __device__ __forceinline__ int stage(uint32_t turn) { return turn % kStages; }

  __device__ __forceinline__ void init(int consumer_warps) {
    for (int i = 0; i < kStages; ++i) {
      filled[i].init(1);
      drained[i].init(consumer_warps);
    }
  }

  __device__ __forceinline__ void wait_until_drained(uint32_t turn) {
    drained[stage(turn)].wait(~(turn / kStages) & 1);
  }
  // The barrier that the copies of this turn complete on.
  __device__ __forceinline__ Barrier& announce(uint32_t turn, int bytes) {
    filled[stage(turn)].arrive_expecting(bytes);
    return filled[stage(turn)];
  }

  __device__ __forceinline__ void wait_until_filled(uint32_t turn) {
    filled[stage(turn)].wait(turn / kStages & 1);
  }
  __device__ __forceinline__ void release(uint32_t turn) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) drained[stage(turn)].arrive();
  }
};

// Dynamic shared memory, aligned for the swizzle. Launches ask for kSharedSlack more bytes.
constexpr int kSharedSlack = 1024;

template <class Shared>
__device__ __forceinline__ Shared& aligned_shared() {
  extern __shared__ char bytes[];
  return *reinterpret_cast<Shared*>(bytes + (-shared_address(bytes) & (kSharedSlack - 1)));
}

// Through a shuffle, so that the compiler knows it to be the same across the warp.
__device__ __forceinline__ int warpgroup() {
  return __shfl_sync(~0u, threadIdx.x / kGroupThreads, 0);
}

}  // namespace fastattn::gpu::hopper
