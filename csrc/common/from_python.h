// Reads the tuples that fastattn/backends/native.py writes.
#pragma once

#include <pybind11/pybind11.h>

#include "common/problem.h"

namespace fastattn {

// The C interface, since pybind11's casts would take longer than a small call's kernel.
class Fields {
 public:
  explicit Fields(pybind11::handle tuple) : tuple_(tuple.ptr()) {
    if (!PyTuple_Check(tuple_)) throw pybind11::type_error("expected a tuple");
  }

  pybind11::handle next() {
    if (index_ == PyTuple_GET_SIZE(tuple_)) throw pybind11::index_error("too few fields");
    return PyTuple_GET_ITEM(tuple_, index_++);
  }

  int64_t integer() { return checked(PyLong_AsLongLong(next().ptr())); }
  double real() { return checked(PyFloat_AsDouble(next().ptr())); }

 private:
  template <class T>
  static T checked(T value) {
    if (value == -1 && PyErr_Occurred()) throw pybind11::error_already_set();
    return value;
  }

  PyObject* tuple_;
  Py_ssize_t index_ = 0;
};

// None, or an address.
template <class T>
T* read_pointer(pybind11::handle address) {
  if (address.is_none()) return nullptr;
  void* pointer = PyLong_AsVoidPtr(address.ptr());
  if (!pointer && PyErr_Occurred()) throw pybind11::error_already_set();
  return static_cast<T*>(pointer);
}

// None, or (address, dtype, sizes, strides).
inline View read_view(pybind11::handle object) {
  View view;
  if (object.is_none()) return view;
  Fields fields(object);
  view.data = read_pointer<void>(fields.next());
  view.dtype = DType(fields.integer());
  Fields sizes(fields.next()), strides(fields.next());
  for (int axis = 0; axis < 4; ++axis) {
    view.size[axis] = sizes.integer();
    view.stride[axis] = strides.integer() * (view.size[axis] != 1);
  }
  return view;
}

inline Problem read_problem(pybind11::handle object) {
  Fields fields(object);
  Problem p;
  for (View* view :
       {&p.q, &p.k, &p.v, &p.bias, &p.mask, &p.relative_bias, &p.sinks, &p.alibi_slopes}) {
    *view = read_view(fields.next());
  }
  for (const int64_t** indices : {&p.seed, &p.q_lengths, &p.kv_lengths, &p.q_offsets,
                                  &p.cu_seqlens_q, &p.cu_seqlens_k, &p.page_table}) {
    *indices = read_pointer<const int64_t>(fields.next());
  }
  for (int* value : {&p.batch, &p.max_q, &p.max_k, &p.q_offset, &p.left, &p.right}) {
    *value = int(fields.integer());
  }
  p.align_ends = fields.integer();
  for (double* value : {&p.scale, &p.softcap, &p.keep_scale}) *value = fields.real();
  for (uint32_t* value : {&p.dropout_threshold, &p.dropout_q_origin, &p.dropout_k_origin}) {
    *value = uint32_t(fields.integer());
  }
  p.heads = int(p.q.size[1]);
  p.kv_heads = int(p.k.size[1]);
  p.head_dim = int(p.q.size[3]);
  p.value_dim = int(p.v.size[3]);
  return p;
}

}  // namespace fastattn
