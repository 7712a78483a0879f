// Counter-based dropout: whether score (b, h, i, j) survives is a hash of those four and the seed.
// fastattn/reference/dropout.py and the Triton kernels compute the same bits.
//
// The costly mixing is done once a row and once a column, which leaves two multiplications a
// score. Each step is a bijection, so no two rows, and no two columns, of a head share a key.
#pragma once

#include <cstdint>

#include "common/portability.h"

namespace fastattn {

// The multipliers of MurmurHash3's finaliser.
constexpr uint32_t kMixFirst = 0x85EBCA6Bu;
constexpr uint32_t kMixSecond = 0xC2B2AE35u;

FASTATTN_INLINE uint32_t mix(uint32_t x) {
  x = (x ^ (x >> 16)) * kMixFirst;
  x = (x ^ (x >> 13)) * kMixSecond;
  return x ^ (x >> 16);
}

// The keys of one head of one sequence. Callers add the problem's dropout origins to i and j.
struct DropoutKeys {
  uint32_t first, second;

  FASTATTN_INLINE uint32_t row(uint32_t i) const { return mix(mix(i ^ first) + second); }
  FASTATTN_INLINE uint32_t column(uint32_t j) const {
    return mix(mix(j + second) ^ first ^ 0x68E31DA4u);
  }
};

FASTATTN_INLINE DropoutKeys dropout_keys(int64_t seed, uint32_t b, uint32_t h) {
  const uint32_t low = uint32_t(seed), high = uint32_t(uint64_t(seed) >> 32);
  const uint32_t first = mix(mix(mix(low ^ 0x9E3779B9u) + b) ^ high);
  const uint32_t second = mix(mix(mix(high ^ 0x7F4A7C15u) + h) ^ first);
  return {mix(first + h), second};
}

// Whether dropout keeps a score. `threshold` has 31 bits.
FASTATTN_INLINE bool dropout_keeps(uint32_t row_key, uint32_t column_key, uint32_t threshold) {
  const uint32_t bits = (row_key ^ column_key) * kMixFirst;
  return (bits ^ (bits >> 16)) * kMixSecond >= 2 * threshold;
}

}  // namespace fastattn
