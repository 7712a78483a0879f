// Which instructions this processor has, and its operating system allows.
#pragma once

namespace fastattn::cpu {

struct Processor {
  bool avx2 = false;         // with FMA and F16C
  bool avx512 = false;       // F, DQ, BW and VL
  bool avx512_bf16 = false;  // and faster than fp32
  // The integer dot products.
  bool avx_vnni = false, avx512_vnni = false, neon_dot = false;
};

Processor detect_processor();

}  // namespace fastattn::cpu
