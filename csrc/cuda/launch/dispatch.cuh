// From a problem to an instantiation and a grid, and from a block's index back to its work.
#pragma once

#include <initializer_list>
#include <stdexcept>

#include "cuda/hardware/hardware.cuh"
#include "cuda/launch/arguments.h"

namespace fastattn::gpu {

template <class T, int kBucket, bool kIsGeneral>
struct KernelTraits {
  using Type = T;
  static constexpr int kDim = kBucket;
  static constexpr bool kGeneral = kIsGeneral;
  // sm_75 has no bf16 tensor cores, so there those kernels are empty and Python refuses the call.
  static constexpr bool kExists = !kTuring || kIsHalf<T>;
};

template <class Run>
void with_element_type(const Problem& p, Run run) {
  p.q.dtype == DType::kFloat16 ? run(Half{}) : run(BFloat16{});
}

// Calls run(KernelTraits<...>{}) with the one of kDims that `dim` is.
template <bool kGeneral, int... kDims, class Run>
void with_type_and_dim(const Problem& p, int dim, Run run) {
  with_element_type(p, [&](auto element) {
    ((dim == kDims ? run(KernelTraits<decltype(element), kDims, kGeneral>{}) : void()), ...);
  });
}

// These two list the variants that are compiled, for the buckets of shapes.h.
template <class Run>
void with_variant(const Problem& p, bool general, Run run) {
  const int dim = head_dim_bucket(p, general);
  general ? with_type_and_dim<true, 64, 96, 128, 256>(p, dim, run)
          : with_type_and_dim<false, 64, 80, 96, 128, 256>(p, dim, run);
}

template <class Run>
void with_decode_variant(const Problem& p, Run run) {
  with_type_and_dim<true, 64, 128, 256>(p, decode_bucket(greater(p.head_dim, p.value_dim)), run);
}

// The blocks of a flattened grid. It has one axis, since the other two end at 65535.
inline int block_count(std::initializer_list<int64_t> sizes) {
  int64_t blocks = 1;
  for (const int64_t size : sizes) {
    blocks *= size;
    if (blocks > INT32_MAX) {
      throw std::length_error(
          "this call needs over 2^31 blocks; for a packed batch, give max_seqlen_q and "
          "max_seqlen_k");
    }
  }
  return int(blocks);
}

// Takes the fastest-moving coordinate off a flat index.
FASTATTN_DEVICE int take(int& index, int size) {
  const int rest = unsigned(index) / unsigned(size), coordinate = index - rest * size;
  index = rest;
  return coordinate;
}

}  // namespace fastattn::gpu
