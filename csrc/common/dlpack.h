// The part of DLPack's C exchange API, major version 1, through which we read torch's tensors.
// It needs no torch header, so one build serves every torch. A test compares it with dlpack.h.
#pragma once

#include <cstdint>

namespace fastattn::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCpu = 1;

enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6 };

// `shape` and `strides` belong to the tensor, and last until it is resized.
struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* older;
  void* unused[3];
  // Returns 0, or sets a Python exception.
  int (*tensor_from_object)(void* object, Tensor* tensor);
};

}  // namespace fastattn::dlpack
