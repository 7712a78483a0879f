// Which lane holds which element, from the PTX manual's sections on mma and ldmatrix fragments.
// `index` counts a lane's elements in register order, the low half first.
#pragma once

namespace emulator {

struct Coordinate {
  int row, column;
};

// The 16x16 left operand of m16n8k16. Its first four elements are the 16x8 one of m16n8k8.
constexpr Coordinate a_element(int lane, int index) {
  return {lane / 4 + index / 2 % 2 * 8, lane % 4 * 2 + index % 2 + index / 4 * 8};
}

// The 16x8 right operand of m16n8k16. Its first two elements are the 8x8 one of m16n8k8.
constexpr Coordinate b_element(int lane, int index) {
  return {lane % 4 * 2 + index % 2 + index / 2 * 8, lane / 4};
}

// The 16x8 sums.
constexpr Coordinate c_element(int lane, int index) {
  return {lane / 4 + index / 2 * 8, lane % 4 * 2 + index % 2};
}

// For ldmatrix.x4. The row is the lane that gave its address.
constexpr Coordinate loaded_element(int lane, int index, bool transposed) {
  const int first_row = index / 2 * 8, along = lane % 4 * 2 + index % 2;
  return transposed ? Coordinate{first_row + along, lane / 4}
                    : Coordinate{first_row + lane / 4, along};
}

}  // namespace emulator
