// Included ahead of kernels.cpp, this turns its AVX-512 intrinsics into SIMDe's AVX2 versions.
// Those that SIMDe 0.7.4 lacks are written out here, after Intel's pseudocode.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

namespace simulated {

template <class To, class From>
inline To as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T, int N>
struct Lanes {
  T at[N];
};

// Converts each of 16 lanes.
template <class Result, class To, class From, class Source, class F>
inline Result convert(const Source& source, F f) {
  const auto from = as<Lanes<From, 16>>(source);
  Lanes<To, 16> to;
  for (int i = 0; i < 16; ++i) to.at[i] = To(f(from.at[i]));
  return as<Result>(to);
}

constexpr auto same = [](auto x) { return x; };

// To nearest even. Denormals become zero, and a NaN becomes quiet.
inline uint16_t round_to_bf16(uint32_t bits) {
  if ((bits & 0x7F800000) == 0) return bits >> 16 & 0x8000;
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return bits >> 16 | 0x40;
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline __m256i cvtneps_pbh(const simde__m512& x) {
  return convert<__m256i, uint16_t, uint32_t>(x, round_to_bf16);
}

inline simde__m512i cvtne2ps_pbh(const simde__m512& high, const simde__m512& low) {
  return as<simde__m512i>(Lanes<Lanes<char, 32>, 2>{
      {as<Lanes<char, 32>>(cvtneps_pbh(low)), as<Lanes<char, 32>>(cvtneps_pbh(high))}});
}

inline simde__m512 shuffle_f32x4(const simde__m512& a, const simde__m512& b, int choice) {
  using Quarters = Lanes<Lanes<float, 4>, 4>;
  const auto x = as<Quarters>(a), y = as<Quarters>(b);
  return as<simde__m512>(Quarters{
      {x.at[choice & 3], x.at[choice >> 2 & 3], y.at[choice >> 4 & 3], y.at[choice >> 6 & 3]}});
}

}  // namespace simulated

// clang-format off
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtneps_pbh
#undef _mm512_cvtne2ps_pbh
#undef _mm512_shuffle_f32x4
#define _mm512_cvtepi32_epi16(x) simulated::convert<__m256i, uint16_t, uint32_t>(x, simulated::same)
#define _mm512_cvtepi32_epi8(x) simulated::convert<__m128i, uint8_t, uint32_t>(x, simulated::same)
#define _mm512_cvtepi32_ps(x) simulated::convert<simde__m512, float, int32_t>(x, simulated::same)
#define _mm512_cvtepu16_epi32(x) simulated::convert<simde__m512i, uint32_t, uint16_t>(x, simulated::same)
#define _mm512_cvtepi8_epi32(x) simulated::convert<simde__m512i, int32_t, int8_t>(x, simulated::same)
#define _mm512_cvtph_ps(x) \
  simulated::convert<simde__m512, float, uint16_t>(x, [](uint16_t h) { return _cvtsh_ss(h); })
#define _mm512_cvtps_ph(x, mode) \
  simulated::convert<__m256i, uint16_t, float>(x, [](float f) { return _cvtss_sh(f, mode); })
#define _mm512_cvtneps_pbh simulated::cvtneps_pbh
#define _mm512_cvtne2ps_pbh simulated::cvtne2ps_pbh
#define _mm512_shuffle_f32x4 simulated::shuffle_f32x4
// clang-format on
