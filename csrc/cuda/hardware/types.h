// Plain types that the kernels, the bindings and both versions of hardware.cuh share.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "common/portability.h"

namespace fastattn::gpu {

constexpr int kWarpSize = 32;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kLog2e = 1.4426950408889634f;

// Elements stay bits until a tensor core or a conversion reads them, so these are only names.
struct Half {};
struct BFloat16 {};
using Element = uint16_t;

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, Half>;

// The unit of every bulk copy.
struct alignas(16) Chunk {
  uint32_t pairs[4];
};
constexpr int kChunkElements = 8;

struct alignas(16) FourFloats {
  float x[4];
};

using SharedAddress = uint32_t;

struct Device {
  int architecture;  // of the code that runs there, as 86
  int multiprocessors;
  int shared_bytes;  // of one multiprocessor
};

// Where a launch goes.
struct Queue {
  int device;
  int architecture;
  uintptr_t stream;

  bool turing() const { return architecture < 80; }
};

// Rounds the bits of a float to bf16, for hardware with no such instruction.
FASTATTN_INLINE uint32_t round_to_bfloat16(uint32_t bits) {
  const bool is_nan = (bits & 0x7FFFFFFFu) > 0x7F800000u;
  return is_nan ? 0x7FFFu : (bits + 0x7FFFu + (bits >> 16 & 1)) >> 16;
}

}  // namespace fastattn::gpu
