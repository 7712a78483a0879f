// One attention call as the native kernels see it. fastattn/core/problem.py documents each field.
#pragma once

#include <cstdint>

#include "common/portability.h"

namespace fastattn {

constexpr int kMaxLength = 1 << 28;
constexpr int kUnbounded = 1 << 30;
// A bias at or below this is taken for an additive mask. Only speed depends on the value.
constexpr float kMaskingBias = -5000;

// A block mask's cells have this side. One that is not full and has no bits is empty.
constexpr int kMaskCell = 64;
constexpr int32_t kFullCell = -2;

enum class DType : int {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kBool,
  kInt8,
  kUInt8,
  kInt32,
  kInt64
};

// The lowest arithmetic that a call allows for its products.
enum class Precision : int { kExact, kHigh, kInt8 };

// A tensor of rank 4, or none. Strides count elements, and are 0 along an axis of size 1.
struct View {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t size[4] = {};
  int64_t stride[4] = {};

  FASTATTN_INLINE explicit operator bool() const { return data != nullptr; }

  FASTATTN_INLINE int64_t offset(int64_t b, int64_t h, int64_t row, int64_t column = 0) const {
    return b * stride[0] + h * stride[1] + row * stride[2] + column * stride[3];
  }

  template <class T>
  FASTATTN_INLINE T* at(int64_t b, int64_t h, int64_t row, int64_t column = 0) const {
    return static_cast<T*>(data) + offset(b, h, row, column);
  }
};

// The fields of a call. In the packed layout the batch axis of q, k, v, the output and the
// gradients has size 1, and so stride 0: `at(b, h, sequence.q_start + i)` is right for dense and
// packed alike.
struct Problem {
  View q, k, v, bias, mask;
  View relative_bias;          // (1, H, 1, 2R+1)
  View sinks;                  // (1, H, 1, 1)
  View alibi_slopes;           // (B or 1, H, 1, 1)
  View k_scales, v_scales;     // fp32, one for each row of k and v, which are then int8
  View mask_cells, mask_bits;  // int32. The bits are (1, N, kMaskCell, 2)
  // The program is the CPU's own encoding, with a row for each instruction. The tables are lists.
  View score_program, score_floats, score_integers;
  const int64_t* score_constants = nullptr;
  const int64_t* seed = nullptr;
  const int64_t* q_lengths = nullptr;
  const int64_t* kv_lengths = nullptr;
  const int64_t* q_offsets = nullptr;
  const int64_t* cu_seqlens_q = nullptr;
  const int64_t* cu_seqlens_k = nullptr;
  const int64_t* page_table = nullptr;  // max_k / page size entries a sequence
  int batch = 0, heads = 0, kv_heads = 0, max_q = 0, max_k = 0, head_dim = 0, value_dim = 0;
  bool align_ends = false;  // the offset is valid keys - valid queries
  int q_offset = 0;
  int left = kUnbounded, right = kUnbounded;
  double scale = 1, softcap = 0;
  uint32_t dropout_threshold = 0;
  double keep_scale = 1;
  uint32_t dropout_q_origin = 0, dropout_k_origin = 0;
  bool deterministic = false;
  Precision precision = Precision::kExact;

  FASTATTN_INLINE int group_size() const { return heads / kv_heads; }
  FASTATTN_INLINE int relative_radius() const { return int(relative_bias.size[3] / 2); }
  FASTATTN_INLINE bool is_masked() const { return mask || mask_cells; }
  // The block mask's bits for query i and the 32 keys from `key`, which is a multiple of 32.
  FASTATTN_INLINE uint32_t mask_word(int b, int h, int i, int key) const {
    const int32_t cell = *mask_cells.at<int32_t>(b, h, i / kMaskCell, key / kMaskCell);
    if (cell < 0 || cell >= mask_bits.size[1]) return cell == kFullCell ? ~0u : 0;
    return *mask_bits.at<uint32_t>(0, cell, i % kMaskCell, key / 32 % 2);
  }
  FASTATTN_INLINE bool has_key_mask() const {
    return mask && mask.size[1] == 1 && mask.size[2] == 1;
  }
};

}  // namespace fastattn
