// Rounds a row of a cache to int8.
#pragma once

#include <cfloat>
#include <cstdint>

#include "common/portability.h"
#include "cpu/vectors/elements.h"

namespace fastattn::cpu {

// As `quantize` of fastattn/cache/quantization.py, for one dense row. It gives the scale.
FASTATTN_INLINE float quantize(const float* row, int64_t width, int8_t* codes) {
  // Magnitudes are in the order of their bits, with NaN at the top.
  int32_t top = 0;
  for (int64_t d = 0; d < width; ++d) {
    top = greater(top, bit_cast<int32_t>(row[d]) & INT32_MAX);
  }
  float scale = bit_cast<float>(top);
  scale = scale / 127 < FLT_MIN ? FLT_MIN : scale / 127;
  for (int64_t d = 0; d < width; ++d) {
    const float shifted = row[d] / scale + 0x1.8p23f;  // its low bits are the nearest integer
    codes[d] = int8_t(bit_cast<int32_t>(shifted));
  }
  return scale;
}

}  // namespace fastattn::cpu
