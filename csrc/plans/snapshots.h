// A copy of what some CPU tensors hold, which is no larger than their storage or their elements.
#pragma once

#include <cstring>

#include "plans/tensors.h"

namespace fastattn::plans {

// Calls f(memory, bytes) for runs that cover the tensor. What `expand` repeats comes once.
template <class F>
void for_each_run(dlpack::Tensor tensor, const char* data, F& f) {
  int64_t distinct = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    distinct *= tensor.strides[axis] ? tensor.shape[axis] : 1;
  }
  const int64_t span = span_of(tensor), size = tensor.bits / 8;
  if (span <= distinct) return f(data, span * size);
  const int64_t step = *tensor.strides++, count = step ? *tensor.shape : 1;
  ++tensor.shape;
  --tensor.rank;
  for (int64_t i = 0; i < count; ++i) for_each_run(tensor, data + i * step * size, f);
}

// The same for a list of tensors and Nones, each after its dtype and layout. False if one has no
// memory on the CPU.
template <class F>
bool for_each_run(py::handle tensors, F f) {
  for (const py::handle object : py::reinterpret_borrow<py::list>(tensors)) {
    dlpack::Tensor tensor{};
    if (!object.is_none() && !read_strided(object, tensor)) return false;
    const int32_t facts[] = {tensor.rank, tensor.type_code, tensor.bits};
    f(facts, sizeof facts);
    if (object.is_none()) continue;
    if (tensor.device_type != dlpack::kCpu || (!tensor.data && span_of(tensor))) return false;
    f(tensor.shape, tensor.rank * sizeof(int64_t));
    f(tensor.strides, tensor.rank * sizeof(int64_t));
    for_each_run(tensor, static_cast<const char*>(tensor.data) + tensor.byte_offset, f);
  }
  return true;
}

inline py::object snapshot(const py::handle* arguments) {
  size_t size = 0;
  for_each_run(arguments[0], [&](const void*, size_t bytes) { size += bytes; });
  py::object copy = owned(PyBytes_FromStringAndSize(nullptr, Py_ssize_t(size)));
  char* next = PyBytes_AS_STRING(copy.ptr());
  for_each_run(arguments[0], [&](const void* run, size_t bytes) {
    if (bytes) std::memcpy(next, run, bytes);
    next += bytes;
  });
  return copy;
}

// Takes the tensors and a snapshot.
inline py::object match_snapshot(const py::handle* arguments) {
  size_t left = size_t(checked(PyBytes_Size(arguments[1].ptr())));
  const char* next = PyBytes_AS_STRING(arguments[1].ptr());
  bool is_same = true;
  const bool is_read = for_each_run(arguments[0], [&](const void* run, size_t bytes) {
    is_same = is_same && bytes <= left && (!bytes || std::memcmp(next, run, bytes) == 0);
    if (!is_same) return;
    next += bytes;
    left -= bytes;
  });
  return py::bool_(is_read && is_same && !left);
}

}  // namespace fastattn::plans
