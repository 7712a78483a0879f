// AVX2 with FMA and F16C. portable.h documents the operations.
#pragma once

#include <immintrin.h>

#include "cpu/vectors/elements.h"

namespace fastattn::cpu::FASTATTN_UNIT {

using Real = float;
constexpr char kInstructionSet[] = "avx2";
constexpr int kLanes = 8;
constexpr int kBlockRows = 6;
constexpr int kBlockVectors = 2;

struct Vec {
  __m256 v;
};

struct Bits {
  __m256i v;
};

FASTATTN_INLINE __m128i load_16_bytes(const void* p) {
  return _mm_loadu_si128(static_cast<const __m128i*>(p));
}

FASTATTN_INLINE Vec splat(Real x) { return {_mm256_set1_ps(x)}; }
FASTATTN_INLINE Vec load(const float* p) { return {_mm256_loadu_ps(p)}; }
FASTATTN_INLINE Vec load(const Half* p) { return {_mm256_cvtph_ps(load_16_bytes(p))}; }
FASTATTN_INLINE Vec load(const BFloat16* p) {
  // One shuffle puts each element in the top of its lane, where widening and shifting take two.
  const __m256i tops = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1, 0x0908,
                                         -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
  const __m256i twice = _mm256_broadcastsi128_si256(load_16_bytes(p));
  return {_mm256_castsi256_ps(_mm256_shuffle_epi8(twice, tops))};
}
FASTATTN_INLINE Vec load(const int8_t* p) {
  return {_mm256_cvtepi32_ps(
      _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p))))};
}

FASTATTN_INLINE void store(float* p, Vec x) { _mm256_storeu_ps(p, x.v); }
FASTATTN_INLINE void store(Half* p, Vec x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm256_cvtps_ph(x.v, _MM_FROUND_TO_NEAREST_INT));
}
FASTATTN_INLINE void store(BFloat16* p, Vec x) {
  const __m256i bits = _mm256_castps_si256(x.v);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd);
  const __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(x.v, x.v, _CMP_UNORD_Q));
  const __m256i tops = _mm256_srli_epi32(_mm256_or_si256(rounded, nan), 16);
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(p),
      _mm_packus_epi32(_mm256_castsi256_si128(tops), _mm256_extracti128_si256(tops, 1)));
}

FASTATTN_INLINE Vec operator+(Vec a, Vec b) { return {_mm256_add_ps(a.v, b.v)}; }
FASTATTN_INLINE Vec operator-(Vec a, Vec b) { return {_mm256_sub_ps(a.v, b.v)}; }
FASTATTN_INLINE Vec operator*(Vec a, Vec b) { return {_mm256_mul_ps(a.v, b.v)}; }
FASTATTN_INLINE Vec operator/(Vec a, Vec b) { return {_mm256_div_ps(a.v, b.v)}; }
FASTATTN_INLINE Vec fma(Vec a, Vec b, Vec c) { return {_mm256_fmadd_ps(a.v, b.v, c.v)}; }
FASTATTN_INLINE Vec max(Vec a, Vec b) { return {_mm256_max_ps(a.v, b.v)}; }
FASTATTN_INLINE Vec min(Vec a, Vec b) { return {_mm256_min_ps(a.v, b.v)}; }
FASTATTN_INLINE Vec abs(Vec x) { return {_mm256_andnot_ps(_mm256_set1_ps(-0.f), x.v)}; }
FASTATTN_INLINE Vec where_less(Vec a, Vec b, Vec x, Vec y) {
  return {_mm256_blendv_ps(y.v, x.v, _mm256_cmp_ps(a.v, b.v, _CMP_LT_OQ))};
}

constexpr int kLowestExponent = -127;
FASTATTN_INLINE Vec times_power_of_two(Vec x, Vec /*n*/, Vec biased) {
  return x * Vec{_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(biased.v), 23))};
}

FASTATTN_INLINE void transpose(Vec (&rows)[kLanes]) {
  __m256 quads[kLanes];
  for (int i = 0; i < kLanes; i += 4) {
    const __m256 a = _mm256_unpacklo_ps(rows[i].v, rows[i + 1].v);
    const __m256 b = _mm256_unpackhi_ps(rows[i].v, rows[i + 1].v);
    const __m256 c = _mm256_unpacklo_ps(rows[i + 2].v, rows[i + 3].v);
    const __m256 d = _mm256_unpackhi_ps(rows[i + 2].v, rows[i + 3].v);
    quads[i] = _mm256_shuffle_ps(a, c, 0x44);
    quads[i + 1] = _mm256_shuffle_ps(a, c, 0xEE);
    quads[i + 2] = _mm256_shuffle_ps(b, d, 0x44);
    quads[i + 3] = _mm256_shuffle_ps(b, d, 0xEE);
  }
  for (int i = 0; i < 4; ++i) {
    rows[i].v = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4].v = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

// Reduces each row to one lane. Combining after each round of shuffles halves what the next moves.
template <class F>
FASTATTN_INLINE Vec fold_each(Vec (&rows)[kLanes], F combine) {
  const auto fold = [=](__m256 a, __m256 b) { return combine(Vec{a}, Vec{b}).v; };
  __m256 twos[4], fours[2];
  for (int i = 0; i < 4; ++i) {
    const __m256 a = rows[2 * i].v, b = rows[2 * i + 1].v;
    twos[i] = fold(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
  }
  for (int i = 0; i < 2; ++i) {
    const __m256 a = twos[2 * i], b = twos[2 * i + 1];
    fours[i] = fold(_mm256_shuffle_ps(a, b, 0x44), _mm256_shuffle_ps(a, b, 0xEE));
  }
  return {fold(_mm256_permute2f128_ps(fours[0], fours[1], 0x20),
               _mm256_permute2f128_ps(fours[0], fours[1], 0x31))};
}

FASTATTN_INLINE Bits splat_bits(uint32_t x) { return {_mm256_set1_epi32(int(x))}; }
FASTATTN_INLINE Bits load_bits(const uint32_t* p) {
  return {_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p))};
}
FASTATTN_INLINE Bits operator^(Bits a, Bits b) { return {_mm256_xor_si256(a.v, b.v)}; }
FASTATTN_INLINE Bits operator*(Bits a, Bits b) { return {_mm256_mullo_epi32(a.v, b.v)}; }
FASTATTN_INLINE Bits high_half(Bits a) { return {_mm256_srli_epi32(a.v, 16)}; }
FASTATTN_INLINE Vec where_at_least(Bits a, Bits b, Vec x) {
  const __m256i chosen = _mm256_cmpeq_epi32(_mm256_max_epu32(a.v, b.v), a.v);
  return {_mm256_and_ps(_mm256_castsi256_ps(chosen), x.v)};
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
