// Lets one function serve both host and device code.
#pragma once

// Always inlined, so that no copy built for one instruction set is linked into another's code.
#if defined(__CUDACC__)
#define FASTATTN_INLINE __host__ __device__ __forceinline__
#elif defined(_MSC_VER)
#define FASTATTN_INLINE __forceinline
#else
#define FASTATTN_INLINE inline __attribute__((always_inline))
#endif

namespace fastattn {

template <class T>
FASTATTN_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FASTATTN_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
FASTATTN_INLINE constexpr T clamp(T x, T low, T high) {
  return lesser(greater(x, low), high);
}

template <class T>
FASTATTN_INLINE constexpr T ceil_div(T x, T divisor) {
  return (x + divisor - 1) / divisor;
}

}  // namespace fastattn
