// A call's signature holds all that validation depends on, so calls that share one share a plan.
//
// It judges no argument: whatever it cannot encode has no signature, and goes to the validator.
#pragma once

#include <cstring>

#include "common/problem.h"
#include "plans/tensors.h"

namespace fastattn::plans {

// `Role` of fastattn/core/plans.py.
struct Role {
  int64_t number;
  int query_axis, key_axis;  // counted back from the end, where -1 is the last. 0 for none
  bool is_indices;

  explicit Role(PyObject* tuple)
      : number(read_integer(PyTuple_GET_ITEM(tuple, 0))),
        query_axis(int(read_integer(PyTuple_GET_ITEM(tuple, 1)))),
        key_axis(int(read_integer(PyTuple_GET_ITEM(tuple, 2)))),
        is_indices(PyTuple_GET_ITEM(tuple, 3) == Py_True) {}
};

class Signature {
 public:
  int64_t queries = -1, keys = -1;  // from the first tensor that has such an axis

  bool add_argument(const Role& role, PyObject* value) {
    add(role.number);
    if (has_tensor_type(value)) return add_tensor(role, value);
    if (role.is_indices && is_sequence(value)) return add_indices(value);
    return add_value(value);
  }

  // The exact type counts, since 1, 1.0 and True are not equally valid.
  bool add_value(PyObject* value, bool may_nest = true) {
    if (value == Py_None) return add(kNone);
    if (PyBool_Check(value)) return add(value == Py_True ? kTrue : kFalse);
    if (PyFloat_CheckExact(value)) {
      const double real = PyFloat_AS_DOUBLE(value);
      return add(kReal) && add_bytes(&real, sizeof real);
    }
    if (int64_t integer; read_small_integer(value, integer)) return add(kInteger) && add(integer);
    if (PyUnicode_CheckExact(value) && PyUnicode_IS_ASCII(value)) {
      const Py_ssize_t size = PyUnicode_GET_LENGTH(value);
      return add(kText) && add(size) && add_bytes(PyUnicode_DATA(value), size);
    }
    if (!may_nest || !is_sequence(value)) return false;
    bool is_encoded = add(kSequence) && add(PySequence_Fast_GET_SIZE(value));
    for (Py_ssize_t i = 0; is_encoded && i < PySequence_Fast_GET_SIZE(value); ++i) {
      is_encoded = add_value(PySequence_Fast_GET_ITEM(value, i), false);
    }
    return is_encoded;
  }

  // None if it does not fit.
  py::object finish() {
    if (!add(queries == keys) || queries > kMaxLength || keys > kMaxLength) return py::none();
    return owned(PyBytes_FromStringAndSize(bytes_, size_));
  }

 private:
  enum Tag { kNone, kFalse, kTrue, kInteger, kReal, kText, kSequence, kIndices, kTensor };
  static constexpr int64_t kFollowsLength = -1;

  static bool is_sequence(PyObject* value) {
    return PyTuple_CheckExact(value) || PyList_CheckExact(value);
  }

  static bool read_small_integer(PyObject* value, int64_t& integer) {
    if (!PyLong_CheckExact(value)) return false;
    int overflow;
    integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow && integer != INT64_MIN;
  }

  // Their values are checked on every call, as those of a tensor are.
  bool add_indices(PyObject* values) {
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(values);
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (int64_t unused; !read_small_integer(PySequence_Fast_GET_ITEM(values, i), unused)) {
        return false;
      }
    }
    return add(kIndices) && add(count);
  }

  bool add_tensor(const Role& role, PyObject* object) {
    dlpack::Tensor tensor;
    if (!read_ordinary(object, tensor) || tensor.rank > 4) return false;
    add(kTensor);
    add(tensor.rank);
    // The strides count only as far as they decide whether a tensor must be converted.
    int64_t flags = read_flag(owned(PyObject_GetAttr(object, torch.requires_grad)));
    bool is_contiguous = true;
    for (int64_t axis = tensor.rank - 1, step = 1; axis >= 0; step *= tensor.shape[axis--]) {
      const int64_t size = tensor.shape[axis], stride = tensor.strides[axis];
      const int from_end = int(axis - tensor.rank);
      int64_t* length = from_end == role.query_axis ? &queries
                        : from_end == role.key_axis ? &keys
                                                    : nullptr;
      if (length && *length < 0) *length = size;
      // Sizes of 0 and 1 have rules of their own.
      add(length && size > 1 && size == *length ? kFollowsLength : size);
      is_contiguous &= size == 1 || stride == step;
      flags = flags << 2 | (size > 1 && stride == 0) << 1 | (from_end == -1 && stride == 1);
    }
    return add(flags << 1 | is_contiguous) && add(tensor.device_type) && add(tensor.device_id) &&
           add(tensor.type_code) && add(tensor.bits) && add(tensor.lanes);
  }

  // Small numbers take a byte, which keeps the hashing short.
  bool add(int64_t number) {
    const bool is_small = -1 <= number && number < INT8_MAX;
    const int8_t first = is_small ? int8_t(number) : INT8_MAX;
    return add_bytes(&first, 1) && (is_small || add_bytes(&number, sizeof number));
  }

  bool add_bytes(const void* bytes, size_t size) {
    is_full_ |= size > sizeof bytes_ - size_;
    if (is_full_) return false;
    std::memcpy(bytes_ + size_, bytes, size);
    size_ += size;
    return true;
  }

  char bytes_[1024];
  size_t size_ = 0;
  bool is_full_ = false;
};

}  // namespace fastattn::plans
