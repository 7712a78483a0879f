// The sums of a linear layer for few rows, where the time goes into reading the weights. Each
// weight is loaded once, in place and in its own dtype.
#pragma once

#include <type_traits>

#include "cpu/layers/inputs.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// Memory serves several sequential streams a quarter faster than one. So the features are cut into
// this many runs, and a block of dot products takes one feature from each.
constexpr int kStreams = 4;
constexpr int kDotRows = kBlockRows * kBlockVectors / kStreams;
constexpr int kPrefetchDistance = 512;  // in bytes, within a stream

// Adds the product of `words` and x, which lies at `address`. With AVX2's sixteen registers GCC
// spills the sums, unless they are updated in place. Widening the weights takes one more register,
// so then one row is read from memory each time.
template <Word kWord>
FASTATTN_INLINE void accumulate(Vec& sum, Vec words, Vec x, [[maybe_unused]] bool rereads,
                                [[maybe_unused]] const Real* address) {
#if defined(FASTATTN_AVX2) && defined(__GNUC__)
  const auto& in_memory = *reinterpret_cast<const __m256_u*>(address);
  if constexpr (kWord == Word::kFloat) {
    if (rereads)
      __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum.v) : "x"(words.v), "m"(in_memory));
    if (!rereads) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum.v) : "x"(words.v), "x"(x.v));
    return;
  }
  if (kWord == Word::kInt16WithoutVnni && rereads) {
    __m256 products;
    __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                     : "+x"(sum.v), "=&x"(products)
                     : "x"(words.v), "m"(in_memory));
    return;
  }
#endif
  sum = dot_words<kWord>(words, x, sum);
}

// Leaves each dot product as a vector still to be summed, in `partial[row][first + stream]`.
// With each cache line of a stream, it asks for the byte `ahead` of its start, and adds `pace`.
template <Word kWord, int kRows, class T>
FASTATTN_INLINE void dot_block(const T* const (&weights)[kStreams], Lines<const Real> rows,
                               int64_t depth, int64_t& ahead, int pace, Vec (*partial)[kLanes],
                               int first) {
  constexpr int kPerWord = numbers_in(kWord), kLine = kCacheLine / sizeof(T);
  Vec sums[kRows][kStreams];
  FASTATTN_UNROLL
  for (int i = 0; i < kRows * kStreams; ++i) sums[i / kStreams][i % kStreams] = zero();
  const Real* inputs = rows.data;
  for (int64_t start = 0; start < depth; start += kLine, inputs += kLine / kPerWord) {
    FASTATTN_UNROLL
    for (int s = 0; s < kStreams; ++s) prefetch(reinterpret_cast<const char*>(weights[s]) + ahead);
    ahead += pace;
    FASTATTN_UNROLL
    for (int d = 0; d < kLine; d += kLanes * kPerWord) {
      const Real* at = inputs + d / kPerWord;
      Vec x[kRows];
      FASTATTN_UNROLL
      for (int r = 0; r < kRows; ++r) x[r] = load(at + r * rows.pitch);
      FASTATTN_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        const Vec words = load_weights<kWord>(weights[s] + start + d);
        FASTATTN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const bool rereads = r == kDotRows - 1 && !std::is_same_v<T, float>;
          accumulate<kWord>(sums[r][s], words, x[r], rereads, at + r * rows.pitch);
        }
      }
    }
  }
  FASTATTN_UNROLL
  for (int i = 0; i < kRows * kStreams; ++i) {
    const int r = i / kStreams, s = i % kStreams;
    partial[r][first + s] = as_floats<kWord>(sums[r][s]);
  }
}

// Calls f(Count<count>) for a count from 1 to kMost.
template <int kMost, class F>
FASTATTN_INLINE void with_count(int count, F f) {
  if (count == kMost) return f(Count<kMost>{});
  if constexpr (kMost > 1) with_count<kMost - 1>(count, f);
}

// The features in each stream, which is such that the sums fill whole vectors.
inline int run_length(int features) { return whole_vectors(features) / kStreams; }

// Adds the dot product of each row with each line of `block`, which is whole cache lines wide. In
// `sums`, the streams take turns.
template <Word kWord, class T>
FASTATTN_NOINLINE void add_dots(const Matrix block, Lines<const Real> rows, int count,
                                Lines<Real> sums) {
  const int run = run_length(block.lines);
  // The passes over the rows share the prefetches, so that memory is never idle.
  const int pace = ceil_div(kCacheLine, ceil_div(count, kDotRows));
  // A single pass is faster the less it runs ahead of the processor's own prefetcher.
  const int lines_ahead = ceil_div<int>(kPrefetchDistance, block.lanes * sizeof(T));
  const int64_t lead = count <= kDotRows ? kPrefetchDistance / 2 : lines_ahead * block.line_step;
  Vec partial[kFewRows][kLanes];
  for (int line = 0; line < run;) {
    for (int first = 0; first < kLanes; first += kStreams, ++line) {
      const T* weights[kStreams];
      FASTATTN_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        weights[s] = reinterpret_cast<const T*>(block.at(lesser(s * run + line, block.lines - 1)));
      }
      int64_t ahead = lead;
      for (int row = 0; row < count; row += kDotRows) {
        with_count<kDotRows>(
            lesser(count - row, kDotRows), [&](auto height) FASTATTN_INLINE_LAMBDA {
              dot_block<kWord, decltype(height)::value>(weights, rows.from(row), block.lanes, ahead,
                                                        pace, partial + row, first);
            });
      }
    }
    for (int row = 0; row < count; ++row) {
      Real* to = sums.from(row).data + line * kStreams - kLanes;
      store(to, load(to) + sum_each(partial[row]));
    }
  }
}

// Puts a row of those sums in the order of the features.
inline void join_streams(Real* sums, int features, Real* __restrict room) {
  const int run = run_length(features);
  memcpy(room, sums, run * kStreams * sizeof(Real));
  for (int s = 0; s < kStreams; ++s) {
    for (int i = 0; i < run; ++i) sums[s * run + i] = room[i * kStreams + s];
  }
}

// For weights whose features lie side by side: adds each line of `block`, times each row's input
// for that line. It is a whole number of pairs of vectors wide.
template <class T>
FASTATTN_NOINLINE void add_multiples(const Matrix block, Lines<const Real> rows, int count,
                                     Lines<Real> sums) {
  constexpr int kMostRows = 5;
  // More lines at once save loads and stores of the sums, but memory serves more than eight worse.
  const int together = count > 2 ? 16 : 8;
  for (int line = 0; line < block.lines; line += together) {
    const int lines = lesser(together, block.lines - line);
    for (int lane = 0; lane < block.lanes; lane += 2 * kLanes) {
      const int later = lane + kPrefetchDistance / sizeof(Real);
      const char* ahead = later < block.lanes ? block.at(line, later)
                                              : block.at(line + together, later - block.lanes);
      for (int i = 0; i < together; ++i) prefetch(ahead + i * block.line_step);
      const Lines<const T> weights{reinterpret_cast<const T*>(block.at(line, lane)),
                                   block.line_step / int64_t(sizeof(T))};
      for (int row = 0, size; row < count; row += size) {
        size = next_block(count - row, kMostRows);
        with_count<kMostRows>(size, [&](auto height) FASTATTN_INLINE_LAMBDA {
          constexpr int kRows = decltype(height)::value;
          Vec added[kRows][2];
          sum_block<Word::kFloat>({rows.from(row).data + line, rows.pitch, 1}, weights, lines,
                                  added);
          FASTATTN_UNROLL
          for (int i = 0; i < 2 * kRows; ++i) {
            Real* to = sums.from(row + i / 2).data + lane + i % 2 * kLanes;
            store(to, load(to) + added[i / 2][i % 2]);
          }
        });
      }
    }
  }
}

template <Word kWord>
class FewRows {
 public:
  static constexpr int kMostFeatures = 1024;

  FewRows(const LinearCall& call, Range rows, Real* steps)
      : count_(length(rows)),
        width_(columns_of(call.x)),
        pitch_(pitch_for(width_)),
        room_(int64_t(count_) * pitch_) {
    InputRows<kWord>(call).read(rows, {room_.data(), pitch_}, steps);
  }

  // Fills a line of `sums` for each row.
  void sum(const View& matrix, Range features, Lines<Real> sums) const {
    for (int row = 0; row < count_; ++row) {
      fill(sums.from(row).data, whole_vectors(length(features)), Real(0));
    }
    if (kWord == Word::kFloat && lies_across(matrix)) {
      const int whole = length(features) / (2 * kLanes) * (2 * kLanes);
      const Matrix block = part_of(matrix, {features.begin, features.begin + whole}, {0, width_});
      with_float_type(matrix.dtype, [&](auto t) {
        add_multiples<decltype(t)>(block.transposed(), inputs(0), count_, sums);
      });
      features.begin += whole, sums.data += whole;
    }
    if (features.empty()) return;
    const int line = kCacheLine / size_of(matrix.dtype);
    const int in_place = matrix.stride[3] == 1 ? width_ / line * line : 0;
    // Each lane sums only so many terms, which also keeps the rounding of floats small.
    const int blocks = ceil_div(in_place, kMostTerms * kLanes);
    for (int i = 0; i < blocks; ++i) {
      const Range depth = share_of(in_place, i, blocks, line);
      const Matrix block = part_of(matrix, features, depth);
      if constexpr (kWord != Word::kFloat) {
        add_dots<kWord, int8_t>(block, inputs(depth.begin), count_, sums);
      } else {
        with_element_type(block.dtype, [&](auto t) {
          add_dots<kWord, decltype(t)>(block, inputs(depth.begin), count_, sums);
        });
      }
    }
    if constexpr (kWord == Word::kFloat) add_copied(matrix, features, in_place, sums);
    Real room[kMostFeatures];
    for (int row = 0; row < count_; ++row)
      join_streams(sums.from(row).data, length(features), room);
  }

 private:
  static bool lies_across(const View& matrix) {
    return matrix.stride[2] == 1 && matrix.stride[3] != 1 && matrix.dtype != DType::kInt8;
  }

  Lines<const Real> inputs(int column) const {
    return {room_.data() + column / numbers_in(kWord), pitch_};
  }

  // The weights from column `first` on, which are scattered or less than a cache line.
  void add_copied(const View& matrix, Range features, int first, Lines<Real> sums) const {
    constexpr int kDepth = 256, kLine = kCacheLine / sizeof(Real);
    if (first == width_) return;
    const ScratchScope scope;
    Real* copy = scratch(length(features) * kDepth);
    for (; first < width_; first += kDepth) {
      const Range depth{first, lesser(first + kDepth, width_)};
      const int pitch = ceil_div(length(depth), kLine) * kLine;
      fill(copy, length(features) * pitch, Real(0));
      load_matrix(part_of(matrix, features, depth), copy, pitch);
      const Matrix block = buffer_matrix(copy, pitch, length(features), pitch);
      add_dots<kWord, Real>(block, inputs(first), count_, sums);
    }
  }

  const int count_, width_, pitch_;
  const Room room_;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
