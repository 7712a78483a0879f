// The logarithm, powers and rounding to 16 bits, which only score functions need.
#pragma once

#include "cpu/vectors/activations.h"

namespace fastattn::cpu::FASTATTN_UNIT {

#ifdef FASTATTN_FP64
inline Vec log(Vec x) { return by_library(x, logarithm); }
#else
// The natural logarithm, within two ulp.
FASTATTN_INLINE Vec log(Vec x) {
  // x = 2^n * m, with m between the roots of 1/2 and 2. The compiler vectorises this loop.
  constexpr uint32_t kRootOfHalf = 0x3F3504F3;
  const Vec one = splat(1), smallest = splat(0x1p-126f);
  float m[kLanes], n[kLanes];
  store(m, x * where_less(x, smallest, splat(0x1p24f), one));
  for (int i = 0; i < kLanes; ++i) {
    const uint32_t bits = bit_cast<uint32_t>(m[i]) - kRootOfHalf;
    n[i] = float(int32_t(bits) >> 23);
    m[i] = bit_cast<float>((bits & 0x7FFFFF) + kRootOfHalf);
  }
  // log m = 2 atanh(s) = f - s * (f - rest), where f = m - 1 is exact.
  constexpr Series<4> kRest{{2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f}};
  const Vec f = load(m) - one, s = f / (f + splat(2)), square = s * s;
  const Vec of_m = fma(s, fma(polynomial(kRest, square), square, zero() - f), f);
  const Vec whole = load(n) - where_less(x, smallest, splat(24), zero());
  const Vec finite = where_less(x, splat(kInfinity), fma(whole, splat(Real(kLn2)), of_m), x);
  return where_less(zero(), x, finite, where_less(x, zero(), splat(kNaN), x - splat(kInfinity)));
}
#endif

// e^x for x of either sign.
FASTATTN_INLINE Vec signed_exp(Vec x) {
  const Vec small = exp(zero() - abs(x));
  return where_less(zero(), x, splat(1) / small, small);
}

inline Real power(Real x, Real y) {
  return kIsFloat ? ::powf(float(x), float(y)) : Real(::pow(x, y));
}

// x^y as e^(y log x). That errs more as its exponent grows, so the library takes the large ones.
inline void power_of_lanes(Real* result, const Real* x, const Real* y) {
  const Vec exponent = load(y) * log(load(x)), limit = splat(16);
  store(result, signed_exp(exponent));
  if (!kIsFloat || sum_of_lanes(where_less(abs(exponent), limit, zero(), limit)) > 0) {
    for (int i = 0; i < kLanes; ++i) result[i] = power(x[i], y[i]);
  }
}

inline int64_t integer_power(int64_t x, int64_t y) {
  if (y < 0 && x != 1 && x != -1) return 0;
  uint64_t result = 1, factor = uint64_t(x);
  for (uint64_t bits = y < 0 ? y & 1 : y; bits; bits >>= 1, factor *= factor) {
    if (bits & 1) result *= factor;
  }
  return int64_t(result);
}

FASTATTN_INLINE float round_to_bf16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return x != x ? x : bit_cast<float>((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

FASTATTN_INLINE float round_to_fp16(float x) {
  // Floats near `shifter` are spaced as fp16 is near x, so the sum does the rounding.
  const uint32_t bits = bit_cast<uint32_t>(x);
  const uint32_t exponent = clamp(int(bits >> 23 & 0xFF), 127 - 14, 127 + 15);
  const float shifter = bit_cast<float>((exponent + 13) << 23);
  const float size = (::fabsf(x) + shifter) - shifter;
  return ::copysignf(size > 65504 ? float(kInfinity) : size, x);
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
