// The instructions that a whole warp executes together, and 16-bit conversions.
#include <algorithm>
#include <cstring>
#include <vector>

#include "layouts.h"
#include "machine.h"

namespace emulator {
namespace {

using Lanes = void* const (&)[kLanes];

template <class Operands>
Operands& of(Lanes lanes, int lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

// The compiler's own conversion is a slow library call.
const std::vector<float> kHalves = [] {
  std::vector<float> values(1 << 16);
  for (size_t index = 0; index < values.size(); ++index) {
    const uint16_t bits = index;
    _Float16 value;
    std::memcpy(&value, &bits, sizeof bits);
    values[index] = value;
  }
  return values;
}();

struct Shuffle {
  uint32_t given;
  int source_lane;
  uint32_t taken;
};

struct MatrixLoad {
  const uint16_t* row;
  uint32_t* registers;
};

template <bool kTransposed>
void execute_load(Lanes lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    uint16_t elements[8];
#pragma GCC unroll 8
    for (int index = 0; index < 8; ++index) {
      const auto [row, column] = loaded_element(lane, index, kTransposed);
      elements[index] = of<MatrixLoad>(lanes, row).row[column];
    }
    std::memcpy(of<MatrixLoad>(lanes, lane).registers, elements, sizeof elements);
  }
}

struct Product {
  float* c;
  const uint32_t *a, *b;
};

template <int kDepth, bool kIsHalf>
void execute_mma(Lanes lanes) {
  const auto element = [](const uint32_t* registers, int index) {
    const uint16_t bits = registers[index / 2] >> (index % 2 * 16);
    return kIsHalf ? kHalves[bits] : bfloat16_to_float(bits);
  };
  float a[16][kDepth], b[kDepth][8], sums[16][8] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    const Product& operands = of<Product>(lanes, lane);
#pragma GCC unroll 8
    for (int index = 0; index < kDepth / 2; ++index) {
      a[a_element(lane, index).row][a_element(lane, index).column] = element(operands.a, index);
    }
#pragma GCC unroll 4
    for (int index = 0; index < kDepth / 4; ++index) {
      b[b_element(lane, index).row][b_element(lane, index).column] = element(operands.b, index);
    }
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < kDepth; ++k) {
      for (int n = 0; n < 8; ++n) sums[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 4
    for (int index = 0; index < 4; ++index) {
      const auto [row, column] = c_element(lane, index);
      of<Product>(lanes, lane).c[index] += sums[row][column];
    }
  }
}

}  // namespace

uint32_t ballot(bool vote) {
  uint32_t bits = vote;
  warp_instruction(
      [](Lanes lanes) {
        uint32_t all = 0;
        for (int lane = 0; lane < kLanes; ++lane) all |= of<uint32_t>(lanes, lane) << lane;
        for (int lane = 0; lane < kLanes; ++lane) of<uint32_t>(lanes, lane) = all;
      },
      &bits);
  return bits;
}

uint32_t shuffle(uint32_t value, int source_lane) {
  Shuffle operands{value, source_lane, 0};
  warp_instruction(
      [](Lanes all) {
        for (int lane = 0; lane < kLanes; ++lane) {
          Shuffle& mine = of<Shuffle>(all, lane);
          mine.taken = of<Shuffle>(all, mine.source_lane).given;
        }
      },
      &operands);
  return operands.taken;
}

uint32_t warp_min(uint32_t value) {
  warp_instruction(
      [](Lanes lanes) {
        uint32_t least = ~0u;
        for (int lane = 0; lane < kLanes; ++lane)
          least = std::min(least, of<uint32_t>(lanes, lane));
        for (int lane = 0; lane < kLanes; ++lane) of<uint32_t>(lanes, lane) = least;
      },
      &value);
  return value;
}

void sync_warp() {
  warp_instruction([](Lanes) {}, nullptr);
}

void load_matrices(uint32_t (&registers)[4], uint32_t row, bool transposed) {
  MatrixLoad operands{static_cast<const uint16_t*>(shared_bytes(row, 16)), registers};
  warp_instruction(transposed ? execute_load<true> : execute_load<false>, &operands);
}

void mma(float (&c)[4], const uint32_t* a, const uint32_t* b, int depth, bool is_half) {
  if (depth == 16 && kArchitecture < 80) fault("m16n8k16 needs sm_80");
  Product operands{c, a, b};
  warp_instruction(depth == 8 ? execute_mma<8, true>
                   : is_half  ? execute_mma<16, true>
                              : execute_mma<16, false>,
                   &operands);
}

float half_to_float(uint16_t bits) { return kHalves[bits]; }

float bfloat16_to_float(uint16_t bits) {
  const uint32_t wide = uint32_t(bits) << 16;
  float value;
  std::memcpy(&value, &wide, sizeof value);
  return value;
}

uint16_t float_to_half(float value) {
  const _Float16 rounded = value;
  uint16_t bits;
  std::memcpy(&bits, &rounded, sizeof bits);
  return bits;
}

}  // namespace emulator
