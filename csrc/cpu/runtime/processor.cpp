#include "cpu/runtime/processor.h"

#if defined(__x86_64__) || defined(_M_X64)

#include <cstdint>
#include <initializer_list>

#ifdef _MSC_VER
#include <immintrin.h>
#include <intrin.h>
#else
#include <cpuid.h>
#endif

namespace fastattn::cpu {
namespace {

struct Registers {
  uint32_t a, b, c, d;
};

Registers cpuid(int leaf, int subleaf) {
  Registers r;
#ifdef _MSC_VER
  __cpuidex(reinterpret_cast<int*>(&r), leaf, subleaf);
#else
  __cpuid_count(leaf, subleaf, r.a, r.b, r.c, r.d);
#endif
  return r;
}

// The registers that the operating system saves when it switches threads.
uint32_t saved_state() {
#ifdef _MSC_VER
  return uint32_t(_xgetbv(0));
#else
  uint32_t low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

bool has(uint32_t flags, std::initializer_list<int> bits) {
  for (const int bit : bits) {
    if (!(flags >> bit & 1)) return false;
  }
  return true;
}

}  // namespace

Processor detect_processor() {
  enum { kFma = 12, kXsave = 27, kAvx = 28, kF16c = 29 };
  enum { kAvx2 = 5, kFoundation = 16, kDq = 17, kBw = 30, kVl = 31 };
  enum { kBf16 = 5 };
  enum { kXmm = 1, kYmm = 2, kMasks = 5, kZmmLow = 6, kZmmHigh = 7 };
  Processor found;
  if (cpuid(0, 0).a < 7 || !has(cpuid(1, 0).c, {kFma, kXsave, kAvx, kF16c})) return found;
  const Registers extended = cpuid(7, 0);
  found.avx2 = has(extended.b, {kAvx2}) && has(saved_state(), {kXmm, kYmm});
  found.avx512 = found.avx2 && has(extended.b, {kFoundation, kDq, kBw, kVl}) &&
                 has(saved_state(), {kMasks, kZmmLow, kZmmHigh});
  // The bf16 dot product has twice the rate of fp32 on AMD's processors, and half on Intel's.
  const bool is_amd = cpuid(0, 0).b == 0x68747541;  // "Auth" of "AuthenticAMD"
  found.avx512_bf16 = is_amd && found.avx512 && extended.a >= 1 && has(cpuid(7, 1).a, {kBf16});
  return found;
}

}  // namespace fastattn::cpu

#else

fastattn::cpu::Processor fastattn::cpu::detect_processor() { return {}; }

#endif
