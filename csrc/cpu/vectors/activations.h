// erf, and the activations of feed-forward layers, on vectors.
#pragma once

#include "cpu/vectors/elementary.h"

namespace fastattn::cpu::FASTATTN_UNIT {

template <int N>
FASTATTN_INLINE Vec polynomial(const Series<N>& series, Vec x) {
  Vec sum = splat(series.term[N - 1]);
  FASTATTN_UNROLL
  for (int k = N - 2; k >= 0; --k) sum = fma(sum, x, splat(series.term[k]));
  return sum;
}

#ifdef FASTATTN_FP64
template <class F>
FASTATTN_INLINE Vec by_library(Vec x, F f) {
  Real lanes[kLanes];
  store(lanes, x);
  for (Real& lane : lanes) lane = f(lane);
  return load(lanes);
}

inline Vec normal_tails(Vec t) {
  return by_library(t, [](Real x) { return ::erfc(x * 0.7071067811865476); });
}

inline Vec erf(Vec x) {
  return by_library(x, [](Real lane) { return ::erf(lane); });
}
#else
// The chance that a standard normal is further than t >= 0 from zero. Its logarithm is fitted for
// the least absolute error, 4e-8, and keeps falling beyond the fit.
FASTATTN_INLINE Vec normal_tails(Vec t) {
  constexpr Series<8> kLogOverT{{-0.797886372f, -0.318286151f, -0.0364377163f, 0.00498530129f,
                                 -0.000176302099f, -8.99580264e-05f, 1.79382751e-05f,
                                 -1.09127836e-06f}};
  return exp(polynomial(kLogOverT, t) * t);
}

FASTATTN_INLINE Vec erf(Vec x) {
  // erf(x) / x as a polynomial in x^2, which keeps the digits near 0.
  constexpr Series<7> kNearZero{{1.12837911f, -0.37612626f, 0.112835854f, -0.026853811f,
                                 0.00518832635f, -0.000801017974f, 7.85381126e-05f}};
  const Vec one = splat(1), far = one - normal_tails(abs(x) * splat(1.41421356f));
  return where_less(abs(x), one, polynomial(kNearZero, x * x) * x,
                    where_less(x, zero(), zero() - far, far));
}
#endif

FASTATTN_INLINE Vec logistic(Vec x) {
  const Vec one = splat(1), small = exp(zero() - abs(x));
  return where_less(x, zero(), small, one) / (one + small);
}

FASTATTN_INLINE Vec gelu(Vec x) {
  const Vec tail = normal_tails(abs(x)) * splat(0.5);
  return x * where_less(x, zero(), tail, splat(1) - tail);
}

// (1 + tanh(u)) / 2 is the logistic of 2u.
FASTATTN_INLINE Vec gelu_by_tanh(Vec x) {
  constexpr double kSlope = 1.5957691216057308;  // 2 * sqrt(2 / pi)
  return x * logistic(x * fma(x * x, splat(Real(kSlope * 0.044715)), splat(Real(kSlope))));
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
