// NEON on 64-bit Arm. portable.h documents the operations.
#pragma once

#include <arm_neon.h>

#include <cstring>

#include "cpu/vectors/elements.h"

namespace fastattn::cpu::FASTATTN_UNIT {

using Real = float;
constexpr char kInstructionSet[] = "neon";
constexpr int kLanes = 4;
constexpr int kBlockRows = 5;
constexpr int kBlockVectors = 4;

struct Vec {
  float32x4_t v;
};

struct Bits {
  uint32x4_t v;
};

FASTATTN_INLINE uint16x4_t load_8_bytes(const void* p) {
  uint16x4_t x;
  memcpy(&x, p, sizeof x);
  return x;
}
FASTATTN_INLINE void store_8_bytes(void* p, uint16x4_t x) { memcpy(p, &x, sizeof x); }

FASTATTN_INLINE Vec splat(Real x) { return {vdupq_n_f32(x)}; }
FASTATTN_INLINE Vec load(const float* p) { return {vld1q_f32(p)}; }
FASTATTN_INLINE Vec load(const Half* p) {
  return {vcvt_f32_f16(vreinterpret_f16_u16(load_8_bytes(p)))};
}
FASTATTN_INLINE Vec load(const BFloat16* p) {
  return {vreinterpretq_f32_u32(vshll_n_u16(load_8_bytes(p), 16))};
}
FASTATTN_INLINE Vec load(const int8_t* p) {
  uint32_t bytes;
  memcpy(&bytes, p, sizeof bytes);
  return {vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes)))))};
}

FASTATTN_INLINE void store(float* p, Vec x) { vst1q_f32(p, x.v); }
FASTATTN_INLINE void store(Half* p, Vec x) {
  store_8_bytes(p, vreinterpret_u16_f16(vcvt_f16_f32(x.v)));
}
FASTATTN_INLINE void store(BFloat16* p, Vec x) {
  const uint32x4_t bits = vreinterpretq_u32_f32(x.v);
  const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
  const uint32x4_t rounded = vaddq_u32(vaddq_u32(bits, vdupq_n_u32(0x7FFF)), odd);
  store_8_bytes(p, vshrn_n_u32(vornq_u32(rounded, vceqq_f32(x.v, x.v)), 16));
}

FASTATTN_INLINE Vec operator+(Vec a, Vec b) { return {vaddq_f32(a.v, b.v)}; }
FASTATTN_INLINE Vec operator-(Vec a, Vec b) { return {vsubq_f32(a.v, b.v)}; }
FASTATTN_INLINE Vec operator*(Vec a, Vec b) { return {vmulq_f32(a.v, b.v)}; }
FASTATTN_INLINE Vec operator/(Vec a, Vec b) { return {vdivq_f32(a.v, b.v)}; }
FASTATTN_INLINE Vec fma(Vec a, Vec b, Vec c) { return {vfmaq_f32(c.v, a.v, b.v)}; }
FASTATTN_INLINE Vec max(Vec a, Vec b) { return {vmaxq_f32(a.v, b.v)}; }
FASTATTN_INLINE Vec min(Vec a, Vec b) { return {vminq_f32(a.v, b.v)}; }
FASTATTN_INLINE Vec where_less(Vec a, Vec b, Vec x, Vec y) {
  return {vbslq_f32(vcltq_f32(a.v, b.v), x.v, y.v)};
}

constexpr int kLowestExponent = -127;
FASTATTN_INLINE Vec times_power_of_two(Vec x, Vec /*n*/, Vec biased) {
  return x * Vec{vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(biased.v), 23))};
}

FASTATTN_INLINE void transpose(Vec (&rows)[kLanes]) {
  const float32x4_t a = vzip1q_f32(rows[0].v, rows[2].v), b = vzip2q_f32(rows[0].v, rows[2].v);
  const float32x4_t c = vzip1q_f32(rows[1].v, rows[3].v), d = vzip2q_f32(rows[1].v, rows[3].v);
  rows[0].v = vzip1q_f32(a, c);
  rows[1].v = vzip2q_f32(a, c);
  rows[2].v = vzip1q_f32(b, d);
  rows[3].v = vzip2q_f32(b, d);
}

FASTATTN_INLINE Bits splat_bits(uint32_t x) { return {vdupq_n_u32(x)}; }
FASTATTN_INLINE Bits load_bits(const uint32_t* p) { return {vld1q_u32(p)}; }
FASTATTN_INLINE Bits operator^(Bits a, Bits b) { return {veorq_u32(a.v, b.v)}; }
FASTATTN_INLINE Bits operator*(Bits a, Bits b) { return {vmulq_u32(a.v, b.v)}; }
FASTATTN_INLINE Bits high_half(Bits a) { return {vshrq_n_u32(a.v, 16)}; }
FASTATTN_INLINE Vec where_at_least(Bits a, Bits b, Vec x) {
  return {vreinterpretq_f32_u32(vandq_u32(vcgeq_u32(a.v, b.v), vreinterpretq_u32_f32(x.v)))};
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
