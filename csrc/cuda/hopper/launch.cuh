// The host's side of a launch: tensor maps, the schedule, and the choice of instantiation.
#pragma once

#include <cudaTypedefs.h>

#include <stdexcept>
#include <string>

#include "cuda/hardware.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/schedule.cuh"
#include "cuda/hopper/tile.cuh"

namespace fastattn::gpu::hopper {

// Found at run time, so that the extension loads on a machine with no driver.
inline PFN_cuTensorMapEncodeTiled_v12000 tensor_map_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault), "find the tensor map encoder");
  if (!function) throw std::runtime_error("this driver has no tensor maps");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// For copies of one panel of `rows` rows.
inline CUtensorMap tensor_map(const View& view, int rows) {
  static const auto encode = tensor_map_encoder();
  cuuint64_t sizes[4], strides[3];
  for (int i = 0; i < 4; ++i) sizes[i] = view.size[3 - i];
  for (int i = 0; i < 3; ++i) strides[i] = greater<int64_t>(view.stride[2 - i] * 2, 16);
  const cuuint32_t box[4] = {kPanelWidth, cuuint32_t(rows), 1, 1}, steps[4] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult error =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, view.data, sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (error != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(error));
  }
  return map;
}

inline bool tiles_cost_the_same(const Problem& p) {
  return p.left == kUnbounded && p.right == kUnbounded && !p.q_lengths && !p.kv_lengths &&
         !p.cu_seqlens_q;
}

// `head_bytes` is what all the tiles of one head read, and so should find in L2.
inline Schedule make_schedule(const Problem& p, int heads, int tiles, int64_t head_bytes,
                              int* counter) {
#ifndef SECTION_MB
#define SECTION_MB 16
#endif
  constexpr int64_t kSectionBytes = SECTION_MB << 20;
  const int all_heads = p.batch * heads;
  if (tiles_cost_the_same(p)) return {heads, all_heads, 1, tiles, nullptr};
  const int section_heads = int(clamp<int64_t>(kSectionBytes / head_bytes, 1, all_heads));
  return {heads, all_heads, section_heads, tiles, counter};
}

template <auto kernel, class Kernel, class Arguments>
void launch_persistent(const Queue& queue, const Arguments& arguments) {
  int multiprocessors;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, queue.device),
        "count multiprocessors");
  launch_kernel<kernel>(queue, lesser(multiprocessors, arguments.schedule.size()), Kernel::kThreads,
                        sizeof(typename Kernel::Shared) + kSharedSlack, arguments);
}

inline int padded_head_dim(const Problem& p) {
  return greater(p.head_dim, p.value_dim) <= 64 ? 64 : 128;
}

// Calls `launch` with a value of the element type and the padded head dim as a constant.
template <class Launch>
void for_instantiation(const Problem& p, Launch launch) {
  const auto with_element = [&](auto element) {
    if (padded_head_dim(p) == 64) return launch(element, std::integral_constant<int, 64>());
    launch(element, std::integral_constant<int, 128>());
  };
#ifndef ONLY_BF16
  if (p.q.dtype == DType::kFloat16) return with_element(Half());
#endif
  with_element(BFloat16());
}

}  // namespace fastattn::gpu::hopper
