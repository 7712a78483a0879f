// AVX2 with FMA and F16C, on doubles. portable.h documents the operations.
#pragma once

#include <immintrin.h>

#include <cstring>

#include "cpu/vectors/elements.h"

namespace fastattn::cpu::FASTATTN_UNIT {

using Real = double;
constexpr char kInstructionSet[] = "avx2";
constexpr int kLanes = 4;
constexpr int kBlockRows = 6;
constexpr int kBlockVectors = 2;

struct Vec {
  __m256d v;
};

struct Bits {
  __m128i v;
};

FASTATTN_INLINE __m128i load_8_bytes(const void* p) {
  int64_t bytes;
  memcpy(&bytes, p, sizeof bytes);
  return _mm_cvtsi64_si128(bytes);
}

FASTATTN_INLINE Vec splat(Real x) { return {_mm256_set1_pd(x)}; }
FASTATTN_INLINE Vec load(const double* p) { return {_mm256_loadu_pd(p)}; }
FASTATTN_INLINE Vec load(const float* p) { return {_mm256_cvtps_pd(_mm_loadu_ps(p))}; }
FASTATTN_INLINE Vec load(const Half* p) { return {_mm256_cvtps_pd(_mm_cvtph_ps(load_8_bytes(p)))}; }
FASTATTN_INLINE Vec load(const BFloat16* p) {
  return {
      _mm256_cvtps_pd(_mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), load_8_bytes(p))))};
}
FASTATTN_INLINE Vec load(const int8_t* p) {
  int32_t bytes;
  memcpy(&bytes, p, sizeof bytes);
  return {_mm256_cvtepi32_pd(_mm_cvtepi8_epi32(_mm_cvtsi32_si128(bytes)))};
}
FASTATTN_INLINE void store(double* p, Vec x) { _mm256_storeu_pd(p, x.v); }

FASTATTN_INLINE Vec operator+(Vec a, Vec b) { return {_mm256_add_pd(a.v, b.v)}; }
FASTATTN_INLINE Vec operator-(Vec a, Vec b) { return {_mm256_sub_pd(a.v, b.v)}; }
FASTATTN_INLINE Vec operator*(Vec a, Vec b) { return {_mm256_mul_pd(a.v, b.v)}; }
FASTATTN_INLINE Vec operator/(Vec a, Vec b) { return {_mm256_div_pd(a.v, b.v)}; }
FASTATTN_INLINE Vec fma(Vec a, Vec b, Vec c) { return {_mm256_fmadd_pd(a.v, b.v, c.v)}; }
FASTATTN_INLINE Vec max(Vec a, Vec b) { return {_mm256_max_pd(a.v, b.v)}; }
FASTATTN_INLINE Vec min(Vec a, Vec b) { return {_mm256_min_pd(a.v, b.v)}; }
FASTATTN_INLINE Vec where_less(Vec a, Vec b, Vec x, Vec y) {
  return {_mm256_blendv_pd(y.v, x.v, _mm256_cmp_pd(a.v, b.v, _CMP_LT_OQ))};
}

constexpr int kLowestExponent = -1023;
FASTATTN_INLINE Vec times_power_of_two(Vec x, Vec /*n*/, Vec biased) {
  return x * Vec{_mm256_castsi256_pd(_mm256_slli_epi64(_mm256_castpd_si256(biased.v), 52))};
}

FASTATTN_INLINE void transpose(Vec (&rows)[kLanes]) {
  const __m256d a = _mm256_unpacklo_pd(rows[0].v, rows[1].v);
  const __m256d b = _mm256_unpackhi_pd(rows[0].v, rows[1].v);
  const __m256d c = _mm256_unpacklo_pd(rows[2].v, rows[3].v);
  const __m256d d = _mm256_unpackhi_pd(rows[2].v, rows[3].v);
  rows[0].v = _mm256_permute2f128_pd(a, c, 0x20);
  rows[1].v = _mm256_permute2f128_pd(b, d, 0x20);
  rows[2].v = _mm256_permute2f128_pd(a, c, 0x31);
  rows[3].v = _mm256_permute2f128_pd(b, d, 0x31);
}

FASTATTN_INLINE Bits splat_bits(uint32_t x) { return {_mm_set1_epi32(int(x))}; }
FASTATTN_INLINE Bits load_bits(const uint32_t* p) {
  return {_mm_loadu_si128(reinterpret_cast<const __m128i*>(p))};
}
FASTATTN_INLINE Bits operator^(Bits a, Bits b) { return {_mm_xor_si128(a.v, b.v)}; }
FASTATTN_INLINE Bits operator*(Bits a, Bits b) { return {_mm_mullo_epi32(a.v, b.v)}; }
FASTATTN_INLINE Bits high_half(Bits a) { return {_mm_srli_epi32(a.v, 16)}; }
FASTATTN_INLINE Vec where_at_least(Bits a, Bits b, Vec x) {
  const __m128i chosen = _mm_cmpeq_epi32(_mm_max_epu32(a.v, b.v), a.v);
  return {_mm256_and_pd(_mm256_castsi256_pd(_mm256_cvtepi32_epi64(chosen)), x.v)};
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
