// Vectors as short arrays, for any processor and for fp64. The compiler vectorises what it can.
// This file also documents what each of its siblings provides.
#pragma once

#include <cstring>

#include "cpu/vectors/elements.h"

namespace fastattn::cpu::FASTATTN_UNIT {

#ifdef FASTATTN_FP64
using Real = double;
using RealBits = uint64_t;
#else
using Real = float;
using RealBits = uint32_t;
#endif

constexpr char kInstructionSet[] = "portable";
constexpr int kLanes = 16 / sizeof(Real);
// The block of a product that fits in the registers.
constexpr int kBlockRows = 4;
constexpr int kBlockVectors = 2;

#ifdef __GNUC__
typedef Real Lanes __attribute__((vector_size(16)));
#else
typedef Real Lanes[kLanes];
#endif

struct Vec {
  Lanes lane;
};

// As many 32-bit integers.
struct Bits {
  uint32_t lane[kLanes];
};

template <class V = Vec, class F>
FASTATTN_INLINE V each_lane(F f) {
  V result{};
  for (int i = 0; i < kLanes; ++i) result.lane[i] = f(i);
  return result;
}

inline float widen(Half half) {
  const uint32_t sign = (uint32_t(half) & 0x8000) << 16, size = uint32_t(half) & 0x7FFF;
  if (size < 0x400) return bit_cast<float>(sign | bit_cast<uint32_t>(float(size) * 0x1p-24f));
  const uint32_t exponent_change = size < 0x7C00 ? 127 - 15 : 255 - 31;
  return bit_cast<float>(sign | ((size << 13) + (exponent_change << 23)));
}

inline Half to_half(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x), sign = bits >> 16 & 0x8000, size = bits & 0x7FFFFFFF;
  if (size > 0x7F800000) return Half(sign | 0x7E00);
  if (size >= 0x47800000) return Half(sign | 0x7C00);
  // Floats near a half are spaced as fp16's denormals are, so the sum does the rounding.
  if (size < 0x38800000) {
    return Half(sign | (bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) & 0x7FF));
  }
  return Half(sign | (size - ((127 - 15) << 23) + 0xFFF + (size >> 13 & 1)) >> 13);
}

inline BFloat16 to_bfloat16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return BFloat16(x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// clang-format off
FASTATTN_INLINE Vec splat(Real x) { return each_lane([&](int) { return x; }); }

// No address needs more than its element's alignment. Stores round to nearest, ties to even.
// With doubles, nothing but doubles is stored.
template <class T>
FASTATTN_INLINE Vec load(const T* p) { return each_lane([&](int i) { return Real(p[i]); }); }
FASTATTN_INLINE Vec load(const Real* p) { Vec x; memcpy(&x, p, sizeof x); return x; }
FASTATTN_INLINE Vec load(const Half* p) { return each_lane([&](int i) { return widen(p[i]); }); }
FASTATTN_INLINE Vec load(const BFloat16* p) {
  return each_lane([&](int i) { return bit_cast<float>(uint32_t(p[i]) << 16); });
}
FASTATTN_INLINE void store(Real* p, Vec x) { memcpy(p, &x, sizeof x); }
FASTATTN_INLINE void store(Half* p, Vec x) {
  for (int i = 0; i < kLanes; ++i) p[i] = to_half(float(x.lane[i]));
}
FASTATTN_INLINE void store(BFloat16* p, Vec x) {
  for (int i = 0; i < kLanes; ++i) p[i] = to_bfloat16(float(x.lane[i]));
}

#ifdef __GNUC__
#define FASTATTN_LANEWISE(op) \
  FASTATTN_INLINE Vec operator op(Vec a, Vec b) { return {a.lane op b.lane}; }
#else
#define FASTATTN_LANEWISE(op) \
  FASTATTN_INLINE Vec operator op(Vec a, Vec b) { \
    return each_lane([&](int i) { return a.lane[i] op b.lane[i]; }); \
  }
#endif
FASTATTN_LANEWISE(+) FASTATTN_LANEWISE(-) FASTATTN_LANEWISE(*) FASTATTN_LANEWISE(/)
#undef FASTATTN_LANEWISE
    // clang-format on

    FASTATTN_INLINE Vec fma(Vec a, Vec b, Vec c) {
  return a * b + c;
}

// a < b ? x : y
FASTATTN_INLINE Vec where_less(Vec a, Vec b, Vec x, Vec y) {
#ifdef __GNUC__
  return {a.lane < b.lane ? x.lane : y.lane};
#else
  return each_lane([&](int i) { return a.lane[i] < b.lane[i] ? x.lane[i] : y.lane[i]; });
#endif
}

// A NaN in b gives NaN. One in a may be lost.
FASTATTN_INLINE Vec max(Vec a, Vec b) { return where_less(b, a, a, b); }
FASTATTN_INLINE Vec min(Vec a, Vec b) { return where_less(a, b, a, b); }

// x * 2^n, where the low bits of `biased` hold n plus the exponent's bias. 0 at the lowest n.
constexpr int kLowestExponent = sizeof(Real) == 4 ? -127 : -1023;
FASTATTN_INLINE Vec times_power_of_two(Vec x, Vec /*n*/, Vec biased) {
  constexpr int shift = sizeof(Real) == 4 ? 23 : 52;
  return x * each_lane([&](int i) {
           return bit_cast<Real>(bit_cast<RealBits>(Real(biased.lane[i])) << shift);
         });
}

FASTATTN_INLINE void transpose(Vec (&rows)[kLanes]) {
  Vec columns[kLanes];
  for (int j = 0; j < kLanes; ++j) columns[j] = each_lane([&](int i) { return rows[i].lane[j]; });
  for (int j = 0; j < kLanes; ++j) rows[j] = columns[j];
}

FASTATTN_INLINE Bits splat_bits(uint32_t x) {
  return each_lane<Bits>([&](int) { return x; });
}
FASTATTN_INLINE Bits load_bits(const uint32_t* p) {
  return each_lane<Bits>([&](int i) { return p[i]; });
}
FASTATTN_INLINE Bits operator^(Bits a, Bits b) {
  return each_lane<Bits>([&](int i) { return a.lane[i] ^ b.lane[i]; });
}
FASTATTN_INLINE Bits operator*(Bits a, Bits b) {
  return each_lane<Bits>([&](int i) { return a.lane[i] * b.lane[i]; });
}
FASTATTN_INLINE Bits high_half(Bits a) {
  return each_lane<Bits>([&](int i) { return a.lane[i] >> 16; });
}
// a >= b ? x : 0
FASTATTN_INLINE Vec where_at_least(Bits a, Bits b, Vec x) {
  return each_lane([&](int i) { return a.lane[i] >= b.lane[i] ? x.lane[i] : 0; });
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
