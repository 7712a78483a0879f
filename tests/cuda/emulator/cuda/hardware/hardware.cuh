// The host version of csrc/cuda/hardware/hardware.cuh, which says what each function means.
#pragma once

#include <math.h>

#include <cfloat>
#include <cstring>

#include "cuda/hardware/types.h"
#include "machine.h"

#define FASTATTN_DEVICE inline
#define FASTATTN_KERNEL(threads, resident_blocks) void
#define FASTATTN_ARGUMENTS const
#define FASTATTN_UNROLL
#define FASTATTN_NO_UNROLL

namespace fastattn::gpu {

constexpr bool kTuring = emulator::kArchitecture < 80;

using emulator::ballot;
using emulator::block_index;
using emulator::commit_copies;
using emulator::sync_warp;
using emulator::thread_index;
using emulator::warp_min;

inline void sync_block(emulator::Site site = {}) {
  if (!emulator::is_removed(site)) emulator::block_barrier(false);
}

inline bool sync_block_any(bool vote) { return emulator::block_barrier(vote); }

inline int from_first_lane(int x) { return emulator::shuffle(x, 0); }

inline float shuffle_xor(float x, int lanes) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  bits = emulator::shuffle(bits, thread_index() % kWarpSize ^ lanes);
  std::memcpy(&x, &bits, sizeof bits);
  return x;
}

inline int lowest_bit(uint32_t bits) { return __builtin_ffs(bits) - 1; }
inline float rounded_product(float a, float b) { return a * b; }

template <class T>
T opaque(T x) {
  return x;
}

template <class T>
T* separate(T* global) {
  return global;
}

inline float fast_exp2(float x) {
  const float power = exp2f(x);
  return power < FLT_MIN ? 0 : power;
}

template <class T>
uint32_t pack(float low, float high) {
  const auto narrow = [](float x) -> uint32_t {
    uint32_t bits;
    std::memcpy(&bits, &x, sizeof bits);
    return kIsHalf<T> ? emulator::float_to_half(x) : round_to_bfloat16(bits);
  };
  return narrow(low) | narrow(high) << 16;
}

template <class T>
float widen(uint16_t bits) {
  return kIsHalf<T> ? emulator::half_to_float(bits) : emulator::bfloat16_to_float(bits);
}

template <class T>
T load_global(const T* source) {
  return *static_cast<T*>(emulator::global_bytes(source, sizeof(T)));
}

template <class T>
void store_global(T* target, T value) {
  *static_cast<T*>(emulator::global_bytes(target, sizeof(T))) = value;
}

inline void atomic_add(float* target, float value) {
  store_global(target, load_global(target) + value);
}

inline SharedAddress shared_memory() { return emulator::shared_start(); }

template <class T>
T load_shared(SharedAddress source) {
  return *static_cast<T*>(emulator::shared_bytes(source, sizeof(T)));
}

template <class T>
void store_shared(SharedAddress target, T value) {
  *static_cast<T*>(emulator::shared_bytes(target, sizeof(T))) = value;
}

inline void copy_async(SharedAddress target, const void* source, bool present) {
  if constexpr (kTuring) {
    store_shared(target, present ? load_global(static_cast<const Chunk*>(source)) : Chunk{});
  } else {
    emulator::start_copy(target, present ? source : nullptr);
  }
}

template <int kPending>
void wait_for_copies(emulator::Site site = {}) {
  if (!emulator::is_removed(site)) emulator::wait_for_copies(kPending);
}

template <bool kTransposed>
void load_matrices(uint32_t (&r)[4], SharedAddress row) {
  emulator::load_matrices(r, row, kTransposed);
}

inline void mma_16x8x8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  const uint32_t a[] = {a0, a1};
  emulator::mma(c, a, &b, 8, true);
}

template <class T>
void mma_16x8x16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const uint32_t b[] = {b0, b1};
  emulator::mma(c, a, b, 16, kIsHalf<T>);
}

template <auto kernel>
Device inspect_device(int) {
  return {emulator::kArchitecture, 16, emulator::kSharedLimit + 1024};
}

template <auto kernel, class Arguments>
void launch_kernel(const Queue&, int blocks, int threads, int shared_bytes,
                   const Arguments& arguments) {
  emulator::run_grid(blocks, threads, shared_bytes, [&] { kernel(arguments); });
}

}  // namespace fastattn::gpu
