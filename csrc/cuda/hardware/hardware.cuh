// Every hardware primitive that the kernels use, and nothing else. The tests put a host version of
// this header in its place (tests/cuda/emulator), so no other file may use a CUDA built-in.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

#include "cuda/hardware/types.h"

#define FASTATTN_DEVICE __device__ __forceinline__
#define FASTATTN_KERNEL(threads, resident_blocks) \
  __global__ __launch_bounds__(threads, resident_blocks) void
#define FASTATTN_ARGUMENTS const __grid_constant__
#define FASTATTN_UNROLL _Pragma("unroll")
#define FASTATTN_NO_UNROLL _Pragma("unroll 1")

namespace fastattn::gpu {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kTuring = true;
#else
constexpr bool kTuring = false;
#endif

// Threads

FASTATTN_DEVICE int thread_index() { return threadIdx.x; }
FASTATTN_DEVICE int block_index() { return blockIdx.x; }
FASTATTN_DEVICE void sync_block() { __syncthreads(); }
FASTATTN_DEVICE bool sync_block_any(bool vote) { return __syncthreads_or(vote); }
FASTATTN_DEVICE void sync_warp() { __syncwarp(); }
FASTATTN_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0u, vote); }
FASTATTN_DEVICE float shuffle_xor(float x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }

// The compiler knows that these two give all lanes the same value, and so can keep it, and what
// follows from it, in the warp's uniform registers.
FASTATTN_DEVICE int from_first_lane(int x) { return __shfl_sync(~0u, x, 0); }

FASTATTN_DEVICE uint32_t warp_min(uint32_t x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(~0u, x);
#else
  for (int step = 1; step < kWarpSize; step *= 2) x = min(x, __shfl_xor_sync(~0u, x, step));
  return from_first_lane(x);
#endif
}

// Arithmetic

FASTATTN_DEVICE int lowest_bit(uint32_t bits) { return __ffs(bits) - 1; }

// Hides where x came from. The compiler can then neither hoist what follows from x out of a loop,
// nor compute x anew inside one.
FASTATTN_DEVICE int opaque(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

template <class T>
FASTATTN_DEVICE T* opaque(T* global) {
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Keeps the compiler from merging the sum that gave a pointer with the offsets that follow.
template <class T>
FASTATTN_DEVICE T* separate(T* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// a * b, never fused with a later addition, so that every kernel rounds a score alike.
FASTATTN_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }

FASTATTN_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Two values rounded to T, the first in the low half.
template <class T>
FASTATTN_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kTuring && kIsHalf<T>) {
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
  } else if constexpr (kTuring) {
    pair = round_to_bfloat16(__float_as_uint(low)) | round_to_bfloat16(__float_as_uint(high)) << 16;
  } else if constexpr (kIsHalf<T>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

template <class T>
FASTATTN_DEVICE float widen(uint16_t bits) {
  float x = __uint_as_float(uint32_t(bits) << 16);
  if constexpr (kIsHalf<T>) asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// Global memory

// Loads through the read-only cache, so only from memory that the running kernel does not write.
template <class T>
FASTATTN_DEVICE T load_global(const T* source) {
  if constexpr (sizeof(T) == 16) {
    const uint4 bits = __ldg(reinterpret_cast<const uint4*>(source));
    T value;
    memcpy(&value, &bits, sizeof value);
    return value;
  } else {
    return __ldg(source);
  }
}

template <class T>
FASTATTN_DEVICE void store_global(T* target, T value) {
  *target = value;
}

FASTATTN_DEVICE void atomic_add(float* target, float value) { atomicAdd(target, value); }

// Shared memory

FASTATTN_DEVICE SharedAddress shared_memory() {
  extern __shared__ __align__(128) char block_memory[];
  return SharedAddress(__cvta_generic_to_shared(block_memory));
}

template <class T>
FASTATTN_DEVICE T load_shared(SharedAddress source) {
  return *static_cast<const T*>(__cvta_shared_to_generic(source));
}

template <class T>
FASTATTN_DEVICE void store_shared(SharedAddress target, T value) {
  *static_cast<T*>(__cvta_shared_to_generic(target)) = value;
}

// Starts a copy of 16 bytes, or of zeros without touching `source`. sm_75 copies at once.
FASTATTN_DEVICE void copy_async(SharedAddress target, const void* source, bool present) {
  if constexpr (kTuring) {
    store_shared(target, present ? load_global(static_cast<const Chunk*>(source)) : Chunk{});
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(source), "r"(present ? 16 : 0)
                 : "memory");
  }
}

// Closes a group of this thread's copies.
FASTATTN_DEVICE void commit_copies() {
  if constexpr (!kTuring) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups but the latest kPending.
template <int kPending>
FASTATTN_DEVICE void wait_for_copies() {
  if constexpr (!kTuring) asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Tensor cores

// Four 8x8 matrices of 16-bit values. Lane l names row l % 8 of matrix l / 8.
template <bool kTransposed>
FASTATTN_DEVICE void load_matrices(uint32_t (&r)[4], SharedAddress row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(row)
                 : "memory");
  }
}

// c (16x8) += a (16x8) b (8x8), in fp16.
FASTATTN_DEVICE void mma_16x8x8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(b));
}

// c (16x8) += a (16x16) b (16x8), from sm_80 on.
template <class T>
FASTATTN_DEVICE void mma_16x8x16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kIsHalf<T>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

// The host's side

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

// Makes a device current for this thread, and then restores the one that torch left current.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "find the current device");
    check(cudaSetDevice(device), "select the device");
  }
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

// Describes a device. `kernel` shows which of the compiled architectures the driver picks for it.
template <auto kernel>
Device inspect_device(int index) {
  const DeviceGuard guard(index);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "load the kernels");
  Device device{.architecture = attributes.ptxVersion};
  check(cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, index),
        "count multiprocessors");
  check(cudaDeviceGetAttribute(&device.shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                               index),
        "size shared memory");
  return device;
}

// Launches a kernel. On one device, it must always ask for the same `shared_bytes`.
template <auto kernel, class Arguments>
void launch_kernel(const Queue& queue, int blocks, int threads, int shared_bytes,
                   const Arguments& arguments) {
  const DeviceGuard guard(queue.device);
  static std::atomic<uint64_t> prepared_devices{0};
  const uint64_t bit = queue.device < 64 ? uint64_t(1) << queue.device : 0;
  if (!(prepared_devices & bit)) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "reserve shared memory");
    prepared_devices |= bit;
  }
  void* pointers[] = {const_cast<Arguments*>(&arguments)};
  check(cudaLaunchKernel(kernel, blocks, threads, pointers, shared_bytes,
                         reinterpret_cast<cudaStream_t>(queue.stream)),
        "launch a kernel");
}

}  // namespace fastattn::gpu
