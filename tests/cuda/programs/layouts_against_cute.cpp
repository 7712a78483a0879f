// Compares the emulator's fragment layouts with CuTe's. It prints how many elements it compared.
#include <cstdio>
#include <cstdlib>
#include <cute/tensor.hpp>

// These need the header above.
#include <cute/atom/copy_atom.hpp>
#include <cute/atom/mma_atom.hpp>

#include "layouts.h"

namespace {

int compared = 0;

// CuTe maps (lane, index) to a position, and `position_of` says the same by the emulator's rule.
template <class Layout, class Position>
void compare(const char* name, Layout layout, Position position_of) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int index = 0; index < cute::size<1>(layout); ++index, ++compared) {
      if (layout(lane, index) == position_of(lane, index)) continue;
      std::printf("%s differs at lane %d, element %d\n", name, lane, index);
      std::exit(1);
    }
  }
}

// A is (M,K), B is (N,K) and C is (M,N), with the first axis fastest.
template <class Instruction>
void compare_mma() {
  using Traits = cute::MMA_Traits<Instruction>;
  compare("A", typename Traits::ALayout{}, [](int lane, int index) {
    const auto [m, k] = emulator::a_element(lane, index);
    return m + 16 * k;
  });
  compare("B", typename Traits::BLayout{}, [](int lane, int index) {
    const auto [k, n] = emulator::b_element(lane, index);
    return n + 8 * k;
  });
  compare("C", typename Traits::CLayout{}, [](int lane, int index) {
    const auto [m, n] = emulator::c_element(lane, index);
    return m + 16 * n;
  });
}

// Copy traits count bits, on the side of the addresses and on that of the registers.
template <class Instruction>
void compare_load(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  compare("ldmatrix", typename Traits::DstLayout{}, [&](int lane, int bit) {
    const auto [row, column] = emulator::loaded_element(lane, bit / 16, transposed);
    return typename Traits::SrcLayout{}(row, column * 16 + bit % 16);
  });
}

}  // namespace

int main() {
  compare_mma<cute::SM75_16x8x8_F32F16F16F32_TN>();
  compare_mma<cute::SM80_16x8x16_F32F16F16F32_TN>();
  compare_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>();
  compare_load<cute::SM75_U32x4_LDSM_N>(false);
  compare_load<cute::SM75_U16x8_LDSM_T>(true);
  std::printf("%d\n", compared);
}
