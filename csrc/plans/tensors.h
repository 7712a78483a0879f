// Whether a kernel may be handed a tensor's memory.
#pragma once

#include "common/python.h"

namespace fastattn::plans {

// Set when the module loads, and never released.
struct Torch {
  PyObject *tensor_type, *parameter_type, *default_dtype;
  PyObject *requires_grad, *is_neg, *untyped_storage, *nbytes, *storage_offset, *kv_indices;
  PyObject *version, *is_inference;
};
inline Torch torch;

inline void load_torch() {
  const py::module_ module = py::module_::import("torch");
  torch.tensor_type = py::object(module.attr("Tensor")).release().ptr();
  torch.parameter_type = py::object(module.attr("nn").attr("Parameter")).release().ptr();
  torch.default_dtype = py::object(module.attr("get_default_dtype")).release().ptr();
  torch.kv_indices = PyUnicode_InternFromString("kv_indices");
  torch.requires_grad = PyUnicode_InternFromString("requires_grad");
  torch.version = PyUnicode_InternFromString("_version");
  torch.is_inference = PyUnicode_InternFromString("is_inference");
  torch.is_neg = PyUnicode_InternFromString("is_neg");
  torch.untyped_storage = PyUnicode_InternFromString("untyped_storage");
  torch.nbytes = PyUnicode_InternFromString("nbytes");
  torch.storage_offset = PyUnicode_InternFromString("storage_offset");
}

inline py::object call_method(py::handle object, PyObject* name) {
  return owned(PyObject_CallMethodNoArgs(object.ptr(), name));
}

// Any other subclass may override what operators do to it.
inline bool has_tensor_type(py::handle object) {
  PyObject* const type = reinterpret_cast<PyObject*>(Py_TYPE(object.ptr()));
  return type == torch.tensor_type || type == torch.parameter_type;
}

// False for meta, sparse and nested tensors, and for the wrappers of transforms.
inline bool read_strided(py::handle object, dlpack::Tensor& tensor) {
  if (!has_tensor_type(object)) return false;
  if (try_read_tensor(object, tensor)) return true;
  PyErr_Clear();
  return false;
}

// The elements from the first to the last, gaps included.
inline int64_t span_of(const dlpack::Tensor& tensor) {
  int64_t span = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return 0;
    span += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return span;
}

// FSDP and offloading shrink the storage of a tensor that keeps its shape.
inline bool exceeds_storage(py::handle object, const dlpack::Tensor& tensor) {
  const int64_t span = span_of(tensor), size = tensor.bits / 8;
  if (span == 0) return false;
  const int64_t end = read_integer(call_method(object, torch.storage_offset)) + span;
  const py::object storage = call_method(object, torch.untyped_storage);
  return end * size > read_integer(call_method(storage, torch.nbytes));
}

// An ordinary tensor's memory is all there, and holds its values.
inline bool read_ordinary(py::handle object, dlpack::Tensor& tensor) {
  return read_strided(object, tensor) && (tensor.data || span_of(tensor) == 0) &&
         !read_flag(call_method(object, torch.is_neg)) && !exceeds_storage(object, tensor);
}

}  // namespace fastattn::plans
