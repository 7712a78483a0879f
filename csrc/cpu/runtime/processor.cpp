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
  enum { kAvx512Vnni = 11 };
  enum { kAvxVnni = 4, kBf16 = 5 };
  enum { kXmm = 1, kYmm = 2, kMasks = 5, kZmmLow = 6, kZmmHigh = 7 };
  Processor found;
  if (cpuid(0, 0).a < 7 || !has(cpuid(1, 0).c, {kFma, kXsave, kAvx, kF16c})) return found;
  const Registers extended = cpuid(7, 0);
  found.avx2 = has(extended.b, {kAvx2}) && has(saved_state(), {kXmm, kYmm});
  found.avx512 = found.avx2 && has(extended.b, {kFoundation, kDq, kBw, kVl}) &&
                 has(saved_state(), {kMasks, kZmmLow, kZmmHigh});
  // The bf16 dot product has twice the rate of fp32 on AMD's processors, and half on Intel's.
  const bool is_amd = cpuid(0, 0).b == 0x68747541;  // "Auth" of "AuthenticAMD"
  const uint32_t newer = extended.a >= 1 ? cpuid(7, 1).a : 0;
  found.avx512_bf16 = is_amd && found.avx512 && has(newer, {kBf16});
  found.avx_vnni = found.avx2 && has(newer, {kAvxVnni});
  found.avx512_vnni = found.avx512 && has(extended.c, {kAvx512Vnni});
  return found;
}

}  // namespace fastattn::cpu

#else

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

fastattn::cpu::Processor fastattn::cpu::detect_processor() {
  Processor found;
#if defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kDotProduct = 1 << 20;  // HWCAP_ASIMDDP
  found.neon_dot = getauxval(AT_HWCAP) & kDotProduct;
#elif defined(__aarch64__) && defined(__APPLE__)
  found.neon_dot = true;  // every Mac with an Arm processor has it
#endif
  return found;
}

#endif
