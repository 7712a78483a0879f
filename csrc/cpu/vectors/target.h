// The vectors of the instruction set being compiled, and small tools that all its code uses.
//
// Everything built on them lives in the namespace FASTATTN_UNIT, so that the linker cannot put one
// instruction set's copy of a function in the place of another's.
#pragma once

#include <math.h>

#include <cstring>
#include <limits>

#include "common/sequence.h"
#include "cpu/runtime/runtime.h"

#if defined(FASTATTN_AVX512)
#include "cpu/vectors/avx512.h"
#elif defined(FASTATTN_AVX2) && defined(FASTATTN_FP64)
#include "cpu/vectors/avx2_fp64.h"
#elif defined(FASTATTN_AVX2)
#include "cpu/vectors/avx2.h"
#elif defined(FASTATTN_NEON)
#include "cpu/vectors/neon.h"
#else
#include "cpu/vectors/portable.h"
#endif

#ifdef __GNUC__
#define FASTATTN_NOINLINE inline __attribute__((noinline))
#define FASTATTN_INLINE_LAMBDA __attribute__((always_inline))
#define FASTATTN_UNROLL _Pragma("GCC unroll 32")
#else
#define FASTATTN_NOINLINE inline __declspec(noinline)
#define FASTATTN_INLINE_LAMBDA
#define FASTATTN_UNROLL
#endif

namespace fastattn::cpu::FASTATTN_UNIT {

constexpr DType kRealDType = sizeof(Real) == 4 ? DType::kFloat32 : DType::kFloat64;
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
constexpr Real kNaN = std::numeric_limits<Real>::quiet_NaN();

constexpr int whole_vectors(int lanes) { return ceil_div(lanes, kLanes) * kLanes; }

// The distance between the lines of a buffer. An odd number of cache lines spreads a column over
// all the sets of the cache.
constexpr int pitch_for(int lanes) {
  constexpr int per_line = kCacheLine / sizeof(Real);
  return (ceil_div(lanes, per_line) | 1) * per_line;
}

FASTATTN_INLINE int length(Range range) { return greater(range.end - range.begin, 0); }

FASTATTN_INLINE Range intersection(Range a, Range b) {
  return {greater(a.begin, b.begin), lesser(a.end, b.end)};
}

FASTATTN_INLINE Range hull(Range a, Range b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {lesser(a.begin, b.begin), greater(a.end, b.end)};
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Cuts [first, count) into pieces of kMost, then of half that, and so on: f(Count<size>, start).
template <int kMost, class F>
FASTATTN_INLINE void in_pieces(int count, F f, int first = 0) {
  for (; first + kMost <= count; first += kMost) f(Count<kMost>{}, first);
  if constexpr (kMost > 1) in_pieces<kMost / 2>(count, f, first);
}

FASTATTN_INLINE Vec zero() { return splat(0); }

// The generic |x|. An instruction set may have its own.
template <class V>
FASTATTN_INLINE V abs(V x) {
  return max(zero() - x, x);
}

FASTATTN_INLINE Vec lane_numbers() {
  static constexpr Real numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  static_assert(sizeof numbers >= sizeof(Vec));
  return load(numbers);
}

// Lane i of the result combines the lanes of rows[i]. An instruction set may have its own.
template <class V, class F>
FASTATTN_INLINE V fold_each(V (&rows)[kLanes], F combine) {
  transpose(rows);
  FASTATTN_UNROLL
  for (int i = kLanes - 1; i > 0; --i) rows[(i - 1) / 2] = combine(rows[(i - 1) / 2], rows[i]);
  return rows[0];
}

FASTATTN_INLINE Vec sum_each(Vec (&rows)[kLanes]) {
  return fold_each(rows, [](Vec a, Vec b) { return a + b; });
}

FASTATTN_INLINE Vec max_each(Vec (&rows)[kLanes]) {
  return fold_each(rows, [](Vec a, Vec b) { return max(a, b); });
}

template <class F>
FASTATTN_INLINE Real reduce(Vec x, F combine) {
  Real lanes[kLanes];
  store(lanes, x);
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] = combine(lanes[i], lanes[i + half]);
  }
  return lanes[0];
}

inline Real first_lane(Vec x) {
  return reduce(x, [](Real a, Real) { return a; });
}
inline Real largest_lane(Vec x) {
  return reduce(x, [](Real a, Real b) { return greater(a, b); });
}
inline Real sum_of_lanes(Vec x) {
  return reduce(x, [](Real a, Real b) { return a + b; });
}

// Prefetches into the second-level cache, which leaves the first to the products.
FASTATTN_INLINE void prefetch([[maybe_unused]] const void* address) {
#if defined(__GNUC__)
  __builtin_prefetch(address, 0, 2);
#elif defined(FASTATTN_AVX2) || defined(FASTATTN_AVX512)
  _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T1);
#endif
}

template <class T>
FASTATTN_INLINE void fill(T* to, int64_t count, T value) {
  for (int64_t i = 0; i < count; ++i) to[i] = value;
}

template <class T = Real>
T* scratch(int count) {
  return static_cast<T*>(take_scratch(count * sizeof(T)));
}

// Uninitialised memory that lasts for a call. A small one is stored inline, with no allocation.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count)
      : data_(static_cast<T*>(
            uint64_t(count) <= sizeof inside_ / sizeof(T) ? inside_ : allocate(count, sizeof(T)))) {
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() {
    if (data_ != static_cast<void*>(inside_)) release(data_);
  }

  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  alignas(T) char inside_[4 * kCacheLine];
  T* data_;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
