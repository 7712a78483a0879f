// Integer operations on the bits of a `Vec`, for the instruction sets that gain from them.
//
//   square_root(x)            of floats
//   from_integers(x)          converts 32-bit integers to floats
//   pack_halves(low, high)    the low 16 bits of each lane of `low`, under those of `high`
//   pack_bytes(low, high)     likewise with 8 bits; the upper half of each lane is unspecified
//   store_halves, store_bytes stores the low 16 or 8 bits of each lane, densely
//   load_as_halves(bytes)     two signed bytes a lane, each widened to 16 bits (x86 only)
//   dot_halves(a, b, sum)     adds the two products of each lane's signed 16-bit integers
//   dot_bytes(a, b, sum)      adds the four products of each lane's bytes; b's are signed
//
// The dot products are written in assembly, so that one compilation serves processors with and
// without them. FASTATTN_DOT_PRODUCTS says that the assembler knows them.
#pragma once

#include "cpu/vectors/target.h"

namespace fastattn::cpu::FASTATTN_UNIT {

#if defined(FASTATTN_AVX512)

constexpr bool kHasInt16Products = true, kHasUnsignedLeftBytes = true;

FASTATTN_INLINE __m512i as_integers(Vec x) { return _mm512_castps_si512(x.v); }
FASTATTN_INLINE Vec as_vec(__m512i x) { return {_mm512_castsi512_ps(x)}; }
FASTATTN_INLINE Vec square_root(Vec x) { return {_mm512_sqrt_ps(x.v)}; }
FASTATTN_INLINE Vec from_integers(Vec x) { return {_mm512_cvtepi32_ps(as_integers(x))}; }
FASTATTN_INLINE Vec load_as_halves(const int8_t* p) {
  return as_vec(_mm512_cvtepi8_epi16(load_32_bytes(p)));
}

template <int kBits>
FASTATTN_INLINE Vec pack(Vec low, Vec high) {
  constexpr int kSelect = 0xD8;  // third ? second : first
  return as_vec(_mm512_ternarylogic_epi32(_mm512_slli_epi32(as_integers(high), kBits),
                                          as_integers(low), _mm512_set1_epi32((1 << kBits) - 1),
                                          kSelect));
}
FASTATTN_INLINE Vec pack_halves(Vec low, Vec high) { return pack<16>(low, high); }
FASTATTN_INLINE Vec pack_bytes(Vec low, Vec high) { return pack<8>(low, high); }
FASTATTN_INLINE void store_halves(void* p, Vec x) {
  store_32_bytes(p, _mm512_cvtepi32_epi16(as_integers(x)));
}
FASTATTN_INLINE void store_bytes(void* p, Vec x) {
  _mm_storeu_si128(static_cast<__m128i*>(p), _mm512_cvtepi32_epi8(as_integers(x)));
}

#if defined(FASTATTN_DOT_INTRINSICS)
FASTATTN_INLINE Vec dot_halves(Vec a, Vec b, Vec sum) {
  return as_vec(_mm512_dpwssd_epi32(as_integers(sum), as_integers(a), as_integers(b)));
}
FASTATTN_INLINE Vec dot_bytes(Vec a, Vec b, Vec sum) {
  return as_vec(_mm512_dpbusd_epi32(as_integers(sum), as_integers(a), as_integers(b)));
}
#elif defined(FASTATTN_DOT_PRODUCTS)
FASTATTN_INLINE Vec dot_halves(Vec a, Vec b, Vec sum) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sum.v) : "v"(a.v), "v"(b.v));
  return sum;
}
FASTATTN_INLINE Vec dot_bytes(Vec a, Vec b, Vec sum) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum.v) : "v"(a.v), "v"(b.v));
  return sum;
}
#endif

#elif defined(FASTATTN_AVX2)

constexpr bool kHasInt16Products = true, kHasUnsignedLeftBytes = true;

FASTATTN_INLINE __m256i as_integers(Vec x) { return _mm256_castps_si256(x.v); }
FASTATTN_INLINE Vec as_vec(__m256i x) { return {_mm256_castsi256_ps(x)}; }
FASTATTN_INLINE Vec square_root(Vec x) { return {_mm256_sqrt_ps(x.v)}; }
FASTATTN_INLINE Vec from_integers(Vec x) { return {_mm256_cvtepi32_ps(as_integers(x))}; }
FASTATTN_INLINE Vec load_as_halves(const int8_t* p) {
  return as_vec(_mm256_cvtepi8_epi16(load_16_bytes(p)));
}
FASTATTN_INLINE Vec pack_halves(Vec low, Vec high) {
  return as_vec(
      _mm256_blend_epi16(as_integers(low), _mm256_slli_epi32(as_integers(high), 16), 0xAA));
}
FASTATTN_INLINE Vec pack_bytes(Vec low, Vec high) {
  return as_vec(_mm256_or_si256(_mm256_and_si256(as_integers(low), _mm256_set1_epi32(0xFF)),
                                _mm256_slli_epi32(as_integers(high), 8)));
}
FASTATTN_INLINE void store_halves(void* p, Vec x) {
  const __m256i lows = _mm256_shuffle_epi8(as_integers(x), _mm256_set1_epi64x(0x0D0C090805040100));
  _mm_storeu_si128(static_cast<__m128i*>(p),
                   _mm256_castsi256_si128(_mm256_permute4x64_epi64(lows, 0x08)));
}
FASTATTN_INLINE void store_bytes(void* p, Vec x) {
  const __m256i lows = _mm256_shuffle_epi8(as_integers(x), _mm256_set1_epi32(0x0C080400));
  _mm_storel_epi64(static_cast<__m128i*>(p), _mm_unpacklo_epi32(_mm256_castsi256_si128(lows),
                                                                _mm256_extracti128_si256(lows, 1)));
}

// `dot_halves` in two instructions, which every processor with AVX2 has.
FASTATTN_INLINE Vec multiply_add_halves(Vec a, Vec b, Vec sum) {
#ifdef __GNUC__
  // Left to itself, GCC reorders the sums until they spill.
  __m256 products;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
          : "+x"(sum.v), "=&x"(products)
          : "x"(a.v), "x"(b.v));
  return sum;
#else
  return as_vec(
      _mm256_add_epi32(as_integers(sum), _mm256_madd_epi16(as_integers(a), as_integers(b))));
#endif
}

#if defined(FASTATTN_DOT_INTRINSICS)
FASTATTN_INLINE Vec dot_halves(Vec a, Vec b, Vec sum) {
  return as_vec(_mm256_dpwssd_avx_epi32(as_integers(sum), as_integers(a), as_integers(b)));
}
FASTATTN_INLINE Vec dot_bytes(Vec a, Vec b, Vec sum) {
  return as_vec(_mm256_dpbusd_avx_epi32(as_integers(sum), as_integers(a), as_integers(b)));
}
#elif defined(FASTATTN_DOT_PRODUCTS)
FASTATTN_INLINE Vec dot_halves(Vec a, Vec b, Vec sum) {
  __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum.v) : "x"(a.v), "x"(b.v));
  return sum;
}
FASTATTN_INLINE Vec dot_bytes(Vec a, Vec b, Vec sum) {
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.v) : "x"(a.v), "x"(b.v));
  return sum;
}
#endif

#elif defined(FASTATTN_NEON)

// NEON has no 16-bit product that is faster than fp32's.
constexpr bool kHasInt16Products = false, kHasUnsignedLeftBytes = false;

FASTATTN_INLINE uint32x4_t as_integers(Vec x) { return vreinterpretq_u32_f32(x.v); }
FASTATTN_INLINE Vec as_vec(uint32x4_t x) { return {vreinterpretq_f32_u32(x)}; }
FASTATTN_INLINE Vec square_root(Vec x) { return {vsqrtq_f32(x.v)}; }
FASTATTN_INLINE Vec from_integers(Vec x) { return {vcvtq_f32_s32(vreinterpretq_s32_f32(x.v))}; }
FASTATTN_INLINE Vec pack_halves(Vec low, Vec high) {
  return as_vec(vsliq_n_u32(as_integers(low), as_integers(high), 16));
}
FASTATTN_INLINE Vec pack_bytes(Vec low, Vec high) {
  return as_vec(vsliq_n_u32(as_integers(low), as_integers(high), 8));
}
FASTATTN_INLINE void store_halves(void* p, Vec x) { store_8_bytes(p, vmovn_u32(as_integers(x))); }
FASTATTN_INLINE void store_bytes(void* p, Vec x) {
  const uint16x4_t halves = vmovn_u32(as_integers(x));
  const uint8x8_t bytes = vmovn_u16(vcombine_u16(halves, halves));
  memcpy(p, &bytes, kLanes);
}

#ifdef FASTATTN_DOT_PRODUCTS
FASTATTN_INLINE Vec dot_bytes(Vec a, Vec b, Vec sum) {
  __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
          : "+w"(sum.v)
          : "w"(a.v), "w"(b.v));
  return sum;
}
#endif

#endif

}  // namespace fastattn::cpu::FASTATTN_UNIT
