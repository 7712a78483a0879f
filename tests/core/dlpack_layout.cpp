// Compiles only if csrc/common/dlpack.h agrees with the dlpack.h that torch ships.
#include <ATen/dlpack.h>

#include <cstddef>

#include "common/dlpack.h"

namespace ours = fastattn::dlpack;

#define SAME_PLACE(Ours, member, Theirs, their_member)                           \
  static_assert(offsetof(ours::Ours, member) == offsetof(Theirs, their_member)); \
  static_assert(sizeof(ours::Ours{}.member) == sizeof(Theirs{}.their_member))

static_assert(sizeof(ours::Tensor) == sizeof(DLTensor));
SAME_PLACE(Tensor, data, DLTensor, data);
SAME_PLACE(Tensor, device_type, DLTensor, device.device_type);
SAME_PLACE(Tensor, device_id, DLTensor, device.device_id);
SAME_PLACE(Tensor, rank, DLTensor, ndim);
SAME_PLACE(Tensor, type_code, DLTensor, dtype.code);
SAME_PLACE(Tensor, bits, DLTensor, dtype.bits);
SAME_PLACE(Tensor, lanes, DLTensor, dtype.lanes);
SAME_PLACE(Tensor, shape, DLTensor, shape);
SAME_PLACE(Tensor, strides, DLTensor, strides);
SAME_PLACE(Tensor, byte_offset, DLTensor, byte_offset);
SAME_PLACE(ExchangeApi, major, DLPackExchangeAPI, header.version.major);
SAME_PLACE(ExchangeApi, older, DLPackExchangeAPI, header.prev_api);
SAME_PLACE(ExchangeApi, tensor_from_object, DLPackExchangeAPI, dltensor_from_py_object_no_sync);

static_assert(ours::kMajorVersion == DLPACK_MAJOR_VERSION && ours::kCpu == kDLCPU);
static_assert(int(ours::kInt) == kDLInt && int(ours::kUInt) == kDLUInt);
static_assert(int(ours::kFloat) == kDLFloat && int(ours::kBFloat) == kDLBfloat);
static_assert(int(ours::kBool) == kDLBool);
