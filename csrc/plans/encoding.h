// Writes Python's values as bytes, which are equal only where the values are.
#pragma once

#include <cstring>

#include "common/python.h"

namespace fastattn::plans {

class Encoding {
 public:
  enum Tag {
    kNone,
    kFalse,
    kTrue,
    kInteger,
    kReal,
    kText,
    kSequence,
    kIndices,
    kTensor,
    kBlockMask,
    kFunction,
    kObject,
    kAbsent
  };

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

  // None if it did not fit.
  py::object bytes() const {
    return is_full_ ? py::none() : owned(PyBytes_FromStringAndSize(bytes_, size_));
  }

  static bool is_sequence(PyObject* value) {
    return PyTuple_CheckExact(value) || PyList_CheckExact(value);
  }

  static bool read_small_integer(PyObject* value, int64_t& integer) {
    if (!PyLong_CheckExact(value)) return false;
    int overflow;
    integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow && integer != INT64_MIN;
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

 private:
  char bytes_[4096];
  size_t size_ = 0;
  bool is_full_ = false;
};

}  // namespace fastattn::plans
