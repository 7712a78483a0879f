// The kinds of word that the product's operands can be made of.
//
// A word fills one lane. It holds one, two or four numbers that follow each other along the summed
// axis, and one instruction multiplies two words and adds up the result.
#pragma once

#include "cpu/matrices/copies.h"

#ifdef FASTATTN_INTEGERS
#include "cpu/vectors/integers.h"
#endif

namespace fastattn::cpu::FASTATTN_UNIT {

enum class Word {
  kFloat,             // one `Real`, or two bf16 numbers with FASTATTN_PAIRS
  kInt16,             // two
  kInt16WithoutVnni,  // the same, multiplied and added in two instructions
  kInt8,              // four
};

#ifdef FASTATTN_PAIRS
constexpr int kFloatsPerWord = 2;
#else
constexpr int kFloatsPerWord = 1;
#endif

constexpr int numbers_in(Word word) {
  return word == Word::kFloat ? kFloatsPerWord : word == Word::kInt8 ? 4 : 2;
}

// Whether this compilation can multiply such words.
constexpr bool is_built(Word word) {
  bool built = word == Word::kFloat;
#if defined(FASTATTN_INTEGERS) && defined(FASTATTN_AVX2)
  built |= word == Word::kInt16WithoutVnni;
#endif
#if defined(FASTATTN_INTEGERS) && defined(FASTATTN_DOT_PRODUCTS)
  built |= word == Word::kInt8 || (word == Word::kInt16 && kHasInt16Products);
#endif
  return built;
}

// Adds the dot product of each lane's two words to `sum`. `V` is a parameter so that only the
// instructions of the words that are built need exist.
template <Word kWord, class V>
FASTATTN_INLINE V dot_words(V a, V b, V sum) {
  if constexpr (kWord == Word::kInt16) {
    return dot_halves(a, b, sum);
  } else if constexpr (kWord == Word::kInt16WithoutVnni) {
    return multiply_add_halves(a, b, sum);
  } else if constexpr (kWord == Word::kInt8) {
    return dot_bytes(a, b, sum);
  } else if constexpr (kFloatsPerWord == 2) {
    return dot_pairs(a, b, sum);
  } else {
    return fma(a, b, sum);
  }
}

// The rest makes words of floats, which without pairs are the floats themselves.

// Packs floats, in place, into words for a sum over the lines. With `lead` 1, a line of zeros comes
// first.
inline void pair_lines([[maybe_unused]] Real* values, [[maybe_unused]] int pitch,
                       [[maybe_unused]] int lines, [[maybe_unused]] int lanes,
                       [[maybe_unused]] int lead = 0) {
#ifdef FASTATTN_PAIRS
  Real* to = values;
  for (int line = -lead; line < lines; line += 2, to += pitch) {
    for (int lane = 0; lane < lanes; lane += kLanes) {
      const Vec even = line >= 0 ? load(values + line * pitch + lane) : zero();
      const Vec odd = line + 1 < lines ? load(values + (line + 1) * pitch + lane) : zero();
      store(to + lane, interleave(even, odd));
    }
  }
#endif
}

// Words for a sum over the lanes: `values` itself, or else written to `room`, which may be it.
inline const Real* pair_lanes(const Real* values, [[maybe_unused]] Real* room,
                              [[maybe_unused]] int pitch, [[maybe_unused]] int lines,
                              [[maybe_unused]] int lanes) {
#ifdef FASTATTN_PAIRS
  for (int line = 0; line < lines; ++line) {
    const Real* from = values + line * pitch;
    for (int lane = 0; lane < lanes; lane += 2 * kLanes) {
      const Vec second = lane + kLanes < lanes ? load(from + lane + kLanes) : zero();
      store(room + line * pitch + lane / 2, concatenate(load(from + lane), second));
    }
  }
  return room;
#else
  return values;
#endif
}

// Loads words for a sum over the lanes of `from`, transposed if asked.
inline void load_words(Matrix from, bool transposed, Real* to, int pitch) {
  // Dense bf16 lines are pairs already, and move as the bits of floats.
  const bool paired = kFloatsPerWord == 2 && from.lane_step == 2 && from.lanes % 2 == 0;
  if (paired) from = {from.data, DType::kFloat32, from.lines, from.lanes / 2, from.line_step, 4};
  load_matrix(transposed ? from.transposed() : from, to, pitch);
  if (paired) return;
  if (transposed) {
    pair_lines(to, pitch, from.lanes, from.lines);
  } else {
    pair_lanes(to, to, pitch, from.lines, from.lanes);
  }
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
