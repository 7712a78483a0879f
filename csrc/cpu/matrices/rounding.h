// Rounds floats to words of 16-bit or 8-bit integers. `kPerWord` is 2 or 4.
//
// Every row of q, k, v and d_out has a scale of its own, and so has every row of weights. No scale
// is shared between tokens, so a hidden token cannot change a bit of any result.
#pragma once

#include "cpu/matrices/product.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// A 16-bit row is scaled to this 2-norm, so the product of two rows cannot overflow. Weights that
// multiply such rows have magnitudes that sum to at most twice this. The rest is room for rounding.
constexpr Real kLargestInt16 = 32700;
// An 8-bit row is scaled to this largest magnitude.
constexpr Real kLargestInt8 = 127;
// What makes a left operand's bytes unsigned, where the instruction needs that.
constexpr Real kLeftByteOffset = kHasUnsignedLeftBytes ? 128 : 0;

// Rounds x * inverse_scale + offset, and leaves the integer in the low bits of each lane.
FASTATTN_INLINE Vec round_to_bits(Vec x, Vec inverse_scale, Real offset = 0) {
  return fma(x, inverse_scale, splat(0x1.8p23f + offset));
}

template <int kPerWord>
FASTATTN_INLINE Vec pack_word(const Vec (&bits)[kPerWord]) {
  if constexpr (kPerWord == 2) {
    return pack_halves(bits[0], bits[1]);
  } else {
    return pack_halves(pack_bytes(bits[0], bits[1]), pack_bytes(bits[2], bits[3]));
  }
}

// The scales of up to a tile of rows. A row that integers cannot hold has a scale of 0 and an
// infinite error, and is left to floats.
struct RowScales {
  static constexpr int kMostRows = 96;
  Real scale[kMostRows], inverse[kMostRows];
  // Rounding moves the product of two rows by about 0.41 * error * error, as a root mean square.
  Real error[kMostRows];
  Real least_error, most_error;
  Range float_rows;  // every row with an infinite error lies in here
};

// Calls f(i, x) for each vector x of each of kLanes rows. Rows past `count` repeat the last.
template <class F>
FASTATTN_INLINE void for_each_vector(Lines<const Real> rows, int count, int width, F f) {
  constexpr int kTogether = 4;  // so that the sums do not wait for each other
  FASTATTN_UNROLL
  for (int first = 0; first < kLanes; first += kTogether) {
    const Real* row[kTogether];
    FASTATTN_UNROLL
    for (int i = 0; i < kTogether; ++i) row[i] = rows.from(lesser(first + i, count - 1)).data;
    for (int d = 0; d < width; d += kLanes) {
      FASTATTN_UNROLL
      for (int i = 0; i < kTogether; ++i) f(first + i, load(row[i] + d));
    }
  }
}

// Finds each row's scale and error. Rows are left to floats if they are not finite or are near the
// ends of fp32's range. With `guard_small`, so are those in which a quarter of the elements would
// keep only a few bits.
template <int kPerWord>
FASTATTN_NOINLINE void find_scales(Lines<const Real> rows, int count, int width, bool guard_small,
                                   RowScales& found) {
  const Vec infinity = splat(kInfinity);
  Vec least = infinity, most = zero();
  for (int first = 0; first < count; first += kLanes) {
    Vec squares[kLanes], largest[kLanes];
    FASTATTN_UNROLL
    for (int i = 0; i < kLanes; ++i) squares[i] = largest[i] = zero();
    for_each_vector(rows.from(first), count - first, width,
                    [&](int i, Vec x) FASTATTN_INLINE_LAMBDA {
                      squares[i] = fma(x, x, squares[i]);
                      largest[i] = max(abs(x), largest[i]);
                    });
    const Vec norm = square_root(sum_each(squares)), top = max_each(largest);
    const Vec scale =
        kPerWord == 2 ? norm * splat(1 / kLargestInt16) : top * splat(1 / kLargestInt8);
    Vec error = where_less(norm, splat(0x1p40f), square_root(scale * norm), infinity);
    error = where_less(zero(), top, where_less(top, splat(0x1p-40f), infinity, error), error);
    if (guard_small) {
      const Vec small = top * splat(kPerWord == 2 ? 0x1p-8f : 0x1p-5f);
      Real levels[kLanes];
      store(levels, small);
      Vec clipped[kLanes];
      FASTATTN_UNROLL
      for (int i = 0; i < kLanes; ++i) clipped[i] = zero();
      for_each_vector(rows.from(first), count - first, width,
                      [&](int i, Vec x) FASTATTN_INLINE_LAMBDA {
                        clipped[i] = clipped[i] + min(abs(x), splat(levels[i]));
                      });
      error = where_less(sum_each(clipped), small * splat(0.75f * width), infinity, error);
    }
    const Vec kept = where_less(error, infinity, scale, zero());
    store(found.scale + first, kept);
    store(found.inverse + first, where_less(zero(), kept, splat(1) / kept, zero()));
    store(found.error + first, error);
    least = min(least, error), most = max(most, error);
  }
  found.least_error = -largest_lane(zero() - least);
  found.most_error = largest_lane(most);
  found.float_rows = {0, 0};
  for (int i = 0; found.most_error == kInfinity && i < count; ++i) {
    if (found.error[i] == kInfinity) found.float_rows = hull(found.float_rows, {i, i + 1});
  }
}

// Stores a vector of a row's integers, from element `lane` on.
template <int kPerWord>
FASTATTN_INLINE void store_integers(Real* words, int lane, Vec bits) {
  kPerWord == 2 ? store_halves(words + lane / 2, bits) : store_bytes(words + lane / 4, bits);
}

// Rounds rows to words for a sum along each. Those of a row that is left to floats mean nothing.
template <int kPerWord>
FASTATTN_NOINLINE void round_along_rows(Lines<const Real> rows, int count, int width,
                                        const RowScales& scales, Real offset, Lines<Real> to) {
  for (int i = 0; i < count; ++i) {
    const Real* row = rows.from(i).data;
    const Vec inverse = splat(scales.inverse[i]);
    for (int d = 0; d < width; d += kLanes) {
      store_integers<kPerWord>(to.from(i).data, d, round_to_bits(load(row + d), inverse, offset));
    }
  }
}

// Rounds rows to words for a sum over the rows.
template <int kPerWord>
FASTATTN_NOINLINE void round_across_rows(Lines<const Real> rows, int count, int width,
                                         const RowScales& scales, Lines<Real> to) {
  for (int first = 0; first < count; first += kPerWord) {
    const Real* row[kPerWord];
    Vec inverse[kPerWord];
    FASTATTN_UNROLL
    for (int i = 0; i < kPerWord; ++i) {
      // Past the end, the weights are zeros and any integers will do.
      const int line = lesser(first + i, count - 1);
      row[i] = rows.from(line).data, inverse[i] = splat(scales.inverse[line]);
    }
    Real* words = to.from(first / kPerWord).data;
    for (int d = 0; d < width; d += kLanes) {
      Vec bits[kPerWord];
      FASTATTN_UNROLL
      for (int i = 0; i < kPerWord; ++i) bits[i] = round_to_bits(load(row[i] + d), inverse[i]);
      store(words + d, pack_word(bits));
    }
  }
}

// The scale for weights of this largest magnitude and this sum of magnitudes. 16-bit weights may be
// negative, and a NaN in their sum gives NaN.
template <int kPerWord>
FASTATTN_INLINE Vec scale_of_weights(Vec largest, Vec sum) {
  const Vec least = splat(0x1p-108f);  // keeps the scale's inverse finite
  if (kPerWord == 4) return max(least, largest) * splat(1 / (kLargestInt8 + kLeftByteOffset));
  return max(max(least, largest), sum * splat(0.5f)) * splat(1 / kLargestInt16);
}

// Turns weights into words for a sum over the lines, in place, after `lead` lines of zeros. Each
// line is first multiplied by the scale of the row that it weighs. Each lane gets a scale.
template <int kPerWord>
FASTATTN_NOINLINE void round_weights_across_lines(Lines<Real> weights, int lines, int lanes,
                                                  int lead, const Real* row_scales,
                                                  Real* lane_scales) {
  const int64_t pitch = weights.pitch;
  for (int lane = 0; lane < lanes; lane += kLanes) {
    Real* column = weights.data + lane;
    const auto scaled = [=](int line) {
      return load(column + line * pitch) * splat(row_scales[line]);
    };
    Vec largest = zero(), sum = zero();
    in_pieces<4>(lines, [&](auto size, int first) FASTATTN_INLINE_LAMBDA {
      Vec top = kPerWord == 2 ? abs(scaled(first)) : scaled(first), total = top;
      FASTATTN_UNROLL
      for (int i = 1; i < decltype(size)::value; ++i) {
        const Vec x = kPerWord == 2 ? abs(scaled(first + i)) : scaled(first + i);
        top = max(top, x), total = total + x;
      }
      largest = max(largest, top), sum = sum + total;
    });
    const Vec scale = scale_of_weights<kPerWord>(largest, sum), inverse = splat(1) / scale;
    store(lane_scales + lane, scale);
    Real* words = column;
    const auto write_word = [&](int first, bool is_whole) FASTATTN_INLINE_LAMBDA {
      Vec bits[kPerWord];
      FASTATTN_UNROLL
      for (int i = 0; i < kPerWord; ++i) {
        const bool exists = is_whole || (0 <= first + i && first + i < lines);
        bits[i] = exists ? round_to_bits(scaled(first + i), inverse) : zero();
      }
      store(words, pack_word(bits));
      words += pitch;
    };
    int first = -lead;
    if (lead > 0) write_word(first, false), first += kPerWord;
    for (; first + kPerWord <= lines; first += kPerWord) write_word(first, true);
    if (first < lines) write_word(first, false);
  }
}

// Turns weights into 16-bit words for a sum along each line. Each lane is first multiplied by the
// scale of the row that it weighs. Each line gets a scale. The lanes past `lanes` must hold zeros.
FASTATTN_NOINLINE void round_weights_along_lines(Lines<const Real> weights, int lines, int lanes,
                                                 const Real* row_scales, Real* line_scales,
                                                 Lines<Real> to) {
  for (int first = 0; first < lines; first += kLanes) {
    const int count = lesser(lines - first, kLanes);
    Vec sums[kLanes];
    FASTATTN_UNROLL
    for (int i = 0; i < kLanes; ++i) sums[i] = zero();
    for (int lane = 0; lane < lanes; lane += kLanes) {
      const Vec scales = load(row_scales + lane);
      FASTATTN_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i < count)
          sums[i] = fma(abs(load(weights.from(first + i).data + lane)), scales, sums[i]);
      }
    }
    // The sum stands in for the largest weight, which would take a second pass across the lanes.
    const Vec sum = sum_each(sums), scale = scale_of_weights<2>(sum, sum);
    Real inverse[kLanes];
    store(line_scales + first, scale);
    store(inverse, splat(1) / scale);
    for (int lane = 0; lane < lanes; lane += kLanes) {
      const Vec scales = load(row_scales + lane);
      FASTATTN_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i >= count) break;
        const Vec x = load(weights.from(first + i).data + lane) * scales;
        store_integers<2>(to.from(first + i).data, lane, round_to_bits(x, splat(inverse[i])));
      }
    }
  }
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
