// exp and tanh on vectors.
#pragma once

#include "cpu/vectors/target.h"

namespace fastattn::cpu::FASTATTN_UNIT {

constexpr double kLn2 = 0.6931471805599453;
constexpr bool kIsFloat = sizeof(Real) == 4;

// exp gives exactly 0 below this.
constexpr double kUnderflow = kLowestExponent * kLn2;

// The coefficients of (2^f - 1) / f for |f| <= 1/2, lowest first.
template <int N>
struct Series {
  static constexpr int kTerms = N;
  Real term[N];
};

template <int N>
constexpr Series<N> taylor_series() {
  Series<N> series{};
  double term = 1;
  for (int k = 0; k < N; ++k) series.term[k] = Real(term *= kLn2 / (k + 1));
  return series;
}

constexpr auto kTanhSeries = taylor_series<kIsFloat ? 7 : 13>();
#ifdef FASTATTN_FP64
constexpr auto kExpSeries = kTanhSeries;
#else
// Fitted for the least relative error in 2^f, which is under one eps.
constexpr Series<5> kExpSeries{
    {0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f}};
#endif

// The integer products need less. These are off by at most 1.1e-4 and 2e-3.
constexpr Series<3> kCubicExpSeries{{0.693282954f, 0.242211178f, 0.0550089089f}};
constexpr Series<2> kQuadraticExpSeries{{0.702942458f, 0.239863110f}};

// e^x = 2^n * 2^f, with a whole n.
struct Exponent {
  Vec f, n, biased;
};

FASTATTN_INLINE Exponent split_exponent(Vec x) {
  // Adding this rounds to a whole number, which lands in the low bits with the exponent's bias.
  const Vec shifter = splat(kIsFloat ? Real(0x1.8p23 + 127) : Real(0x1.8p52 + 1023));
  const Vec log2e = splat(Real(1 / kLn2));
  x = max(splat(Real(kUnderflow)), x);
  const Vec biased = fma(x, log2e, shifter);
  return {fma(x, log2e, shifter - biased), biased - shifter, biased};
}

// e^x for x <= 0 or NaN. Several at once, since one alone is a long chain of dependent steps.
template <const auto& kSeries = kExpSeries, int N>
FASTATTN_INLINE void exponentiate(Vec (&x)[N]) {
  Exponent parts[N];
  FASTATTN_UNROLL
  for (int i = 0; i < N; ++i) {
    parts[i] = split_exponent(x[i]);
    x[i] = splat(kSeries.term[kSeries.kTerms - 1]);
  }
  FASTATTN_UNROLL
  for (int k = kSeries.kTerms - 2; k >= -1; --k) {
    const Vec term = splat(k < 0 ? 1 : kSeries.term[k]);
    FASTATTN_UNROLL
    for (int i = 0; i < N; ++i) x[i] = fma(x[i], parts[i].f, term);
  }
  FASTATTN_UNROLL
  for (int i = 0; i < N; ++i) x[i] = times_power_of_two(x[i], parts[i].n, parts[i].biased);
}

FASTATTN_INLINE Vec exp(Vec x) {
  Vec one[1] = {x};
  exponentiate(one);
  return one[0];
}

// Turns kCount vectors, `step` apart, into e^(x - top), and adds them to `sum`.
template <int kCount, const auto& kSeries = kExpSeries>
FASTATTN_INLINE void exponentiate_vectors(Real* scores, int step, Vec top, Vec& sum) {
  Vec x[kCount];
  FASTATTN_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] = load(scores + i * step) - top;
  exponentiate<kSeries>(x);
  FASTATTN_UNROLL
  for (int i = 0; i < kCount; ++i) store(scores + i * step, x[i]);
  FASTATTN_UNROLL
  for (int i = kCount - 1; i > 0; --i) x[(i - 1) / 2] = x[(i - 1) / 2] + x[i];
  sum = sum + x[0];
}

// tanh through e^y - 1, which keeps its digits near 0.
FASTATTN_INLINE Vec tanh(Vec x) {
  const Exponent parts = split_exponent(abs(x) * splat(-2));
  Vec series = splat(kTanhSeries.term[kTanhSeries.kTerms - 1]);
  FASTATTN_UNROLL
  for (int k = kTanhSeries.kTerms - 2; k >= 0; --k) {
    series = fma(series, parts.f, splat(kTanhSeries.term[k]));
  }
  const Vec power = times_power_of_two(splat(1), parts.n, parts.biased);
  const Vec exp_minus_one = fma(power, series * parts.f, power - splat(1));
  const Vec negative = exp_minus_one / (exp_minus_one + splat(2));
  return where_less(x, zero(), negative, zero() - negative);
}

// What to subtract from a row's scores. A row that is all -inf must give 0 and not NaN.
FASTATTN_INLINE Vec finite_max(Vec row_max) {
  return where_less(splat(-kInfinity), row_max, row_max, zero());
}

// e^(score - row_max), for one row.
inline Real weight_of(Real score, Real row_max) {
  return first_lane(exp(splat(score) - finite_max(splat(row_max))));
}

inline Real logarithm(Real x) { return kIsFloat ? ::logf(float(x)) : Real(::log(double(x))); }

}  // namespace fastattn::cpu::FASTATTN_UNIT
