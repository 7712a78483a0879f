// AVX-512, with or without its bf16 extension. portable.h documents the operations.
#pragma once

// GCC 12 warns of the undefined vectors inside its own intrinsics.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

#include "cpu/vectors/elements.h"

namespace fastattn::cpu::FASTATTN_UNIT {

using Real = float;
constexpr char kInstructionSet[] = "avx512";
constexpr int kLanes = 16;
constexpr int kBlockRows = 6;
constexpr int kBlockVectors = 4;

struct Vec {
  __m512 v;
};

struct Bits {
  __m512i v;
};

FASTATTN_INLINE __m256i load_32_bytes(const void* p) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(p));
}
FASTATTN_INLINE void store_32_bytes(void* p, __m256i x) {
  _mm256_storeu_si256(static_cast<__m256i*>(p), x);
}

FASTATTN_INLINE Vec splat(Real x) { return {_mm512_set1_ps(x)}; }
FASTATTN_INLINE Vec load(const float* p) { return {_mm512_loadu_ps(p)}; }
FASTATTN_INLINE Vec load(const Half* p) { return {_mm512_cvtph_ps(load_32_bytes(p))}; }
FASTATTN_INLINE Vec load(const BFloat16* p) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_32_bytes(p)), 16))};
}
FASTATTN_INLINE Vec load(const int8_t* p) {
  return {_mm512_cvtepi32_ps(
      _mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p))))};
}

FASTATTN_INLINE void store(float* p, Vec x) { _mm512_storeu_ps(p, x.v); }
FASTATTN_INLINE void store(Half* p, Vec x) {
  store_32_bytes(p, _mm512_cvtps_ph(x.v, _MM_FROUND_TO_NEAREST_INT));
}
FASTATTN_INLINE void store(BFloat16* p, Vec x) {
#ifdef FASTATTN_PAIRS
  store_32_bytes(p, (__m256i)_mm512_cvtneps_pbh(x.v));
#else
  const __m512i bits = _mm512_castps_si512(x.v);
  const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  const __m512i rounded = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7FFF)), odd);
  const __mmask16 nan = _mm512_cmp_ps_mask(x.v, x.v, _CMP_UNORD_Q);
  const __m512i kept = _mm512_mask_mov_epi32(rounded, nan, _mm512_set1_epi32(-1));
  store_32_bytes(p, _mm512_cvtepi32_epi16(_mm512_srli_epi32(kept, 16)));
#endif
}

FASTATTN_INLINE Vec operator+(Vec a, Vec b) { return {_mm512_add_ps(a.v, b.v)}; }
FASTATTN_INLINE Vec operator-(Vec a, Vec b) { return {_mm512_sub_ps(a.v, b.v)}; }
FASTATTN_INLINE Vec operator*(Vec a, Vec b) { return {_mm512_mul_ps(a.v, b.v)}; }
FASTATTN_INLINE Vec operator/(Vec a, Vec b) { return {_mm512_div_ps(a.v, b.v)}; }
FASTATTN_INLINE Vec fma(Vec a, Vec b, Vec c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
FASTATTN_INLINE Vec max(Vec a, Vec b) { return {_mm512_max_ps(a.v, b.v)}; }
FASTATTN_INLINE Vec min(Vec a, Vec b) { return {_mm512_min_ps(a.v, b.v)}; }
FASTATTN_INLINE Vec abs(Vec x) { return {_mm512_abs_ps(x.v)}; }
FASTATTN_INLINE Vec where_less(Vec a, Vec b, Vec x, Vec y) {
  return {_mm512_mask_mov_ps(y.v, _mm512_cmp_ps_mask(a.v, b.v, _CMP_LT_OQ), x.v)};
}

constexpr int kLowestExponent = -160;
FASTATTN_INLINE Vec times_power_of_two(Vec x, Vec n, Vec /*biased*/) {
  return {_mm512_scalef_ps(x.v, n.v)};
}

FASTATTN_INLINE void transpose(Vec (&rows)[kLanes]) {
  __m512 quads[kLanes];
  for (int i = 0; i < kLanes; i += 4) {
    const __m512 a = _mm512_unpacklo_ps(rows[i].v, rows[i + 1].v);
    const __m512 b = _mm512_unpackhi_ps(rows[i].v, rows[i + 1].v);
    const __m512 c = _mm512_unpacklo_ps(rows[i + 2].v, rows[i + 3].v);
    const __m512 d = _mm512_unpackhi_ps(rows[i + 2].v, rows[i + 3].v);
    quads[i] = _mm512_shuffle_ps(a, c, 0x44);
    quads[i + 1] = _mm512_shuffle_ps(a, c, 0xEE);
    quads[i + 2] = _mm512_shuffle_ps(b, d, 0x44);
    quads[i + 3] = _mm512_shuffle_ps(b, d, 0xEE);
  }
  for (int i = 0; i < 4; ++i) {
    const __m512 a = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0x88);
    const __m512 b = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0xDD);
    const __m512 c = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0x88);
    const __m512 d = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0xDD);
    rows[i].v = _mm512_shuffle_f32x4(a, c, 0x88);
    rows[i + 4].v = _mm512_shuffle_f32x4(b, d, 0x88);
    rows[i + 8].v = _mm512_shuffle_f32x4(a, c, 0xDD);
    rows[i + 12].v = _mm512_shuffle_f32x4(b, d, 0xDD);
  }
}

// Reduces each row to one lane. Combining after each round of shuffles halves what the next moves.
template <class F>
FASTATTN_INLINE Vec fold_each(Vec (&rows)[kLanes], F combine) {
  const auto fold = [=](__m512 a, __m512 b) { return combine(Vec{a}, Vec{b}).v; };
  __m512 twos[8], fours[4];
  for (int i = 0; i < 8; ++i) {
    const __m512 a = rows[2 * i].v, b = rows[2 * i + 1].v;
    twos[i] = fold(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
  }
  for (int i = 0; i < 4; ++i) {
    const __m512 a = twos[2 * i], b = twos[2 * i + 1];
    fours[i] = fold(_mm512_shuffle_ps(a, b, 0x44), _mm512_shuffle_ps(a, b, 0xEE));
  }
  const auto fold_quarters = [=](__m512 a, __m512 b) {
    return fold(_mm512_shuffle_f32x4(a, b, 0x88), _mm512_shuffle_f32x4(a, b, 0xDD));
  };
  return {fold_quarters(fold_quarters(fours[0], fours[1]), fold_quarters(fours[2], fours[3]))};
}

FASTATTN_INLINE Bits splat_bits(uint32_t x) { return {_mm512_set1_epi32(int(x))}; }
FASTATTN_INLINE Bits load_bits(const uint32_t* p) { return {_mm512_loadu_si512(p)}; }
FASTATTN_INLINE Bits operator^(Bits a, Bits b) { return {_mm512_xor_si512(a.v, b.v)}; }
FASTATTN_INLINE Bits operator*(Bits a, Bits b) { return {_mm512_mullo_epi32(a.v, b.v)}; }
FASTATTN_INLINE Bits high_half(Bits a) { return {_mm512_srli_epi32(a.v, 16)}; }
FASTATTN_INLINE Vec where_at_least(Bits a, Bits b, Vec x) {
  return {_mm512_maskz_mov_ps(_mm512_cmpge_epu32_mask(a.v, b.v), x.v)};
}

#ifdef FASTATTN_PAIRS
// Each lane of these holds the bits of two bf16 numbers.

// The lanes of `first` and then those of `second`.
FASTATTN_INLINE Vec concatenate(Vec first, Vec second) {
  return {_mm512_castsi512_ps((__m512i)_mm512_cvtne2ps_pbh(second.v, first.v))};
}

// Each lane of `even` beside the same lane of `odd`.
FASTATTN_INLINE Vec interleave(Vec even, Vec odd) {
  const __m512i order = _mm512_setr_epi32(
      0x100000, 0x110001, 0x120002, 0x130003, 0x140004, 0x150005, 0x160006, 0x170007, 0x180008,
      0x190009, 0x1A000A, 0x1B000B, 0x1C000C, 0x1D000D, 0x1E000E, 0x1F000F);
  const __m512i halves = _mm512_castps_si512(concatenate(even, odd).v);
  return {_mm512_castsi512_ps(_mm512_permutexvar_epi16(order, halves))};
}

FASTATTN_INLINE Vec dot_pairs(Vec a, Vec b, Vec sum) {
  return {_mm512_dpbf16_ps(sum.v, (__m512bh)_mm512_castps_si512(a.v),
                           (__m512bh)_mm512_castps_si512(b.v))};
}
#endif

}  // namespace fastattn::cpu::FASTATTN_UNIT
