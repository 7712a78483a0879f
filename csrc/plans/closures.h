// Describes all that a function can read. fastattn/core/closures.py says what that may be.
#pragma once

#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "plans/encoding.h"
#include "plans/tensors.h"

namespace fastattn::plans {

// Its objects are never released, since this outlives the interpreter.
struct ClosureRules {
  struct Code {
    int64_t serial;  // which, unlike its address, no other code ever has
    PyObject* names;
  };

  PyObject *names_in = nullptr, *stateless_names = nullptr;
  std::unordered_set<PyObject*> stateless;
  std::unordered_map<PyObject*, Code> codes;
  int64_t serials = 0;
};
inline ClosureRules closure_rules;

class Closure {
 public:
  py::list tensors;  // in the order in which they were reached

  explicit Closure(Encoding& encoding) : to_(encoding) {}

  // False if it reaches what cannot be described.
  bool add_with_settings(PyObject* value) {
    return add(value) && add_identity(owned(PyObject_CallNoArgs(torch.default_dtype)).ptr());
  }

 private:
  static constexpr int kMostValues = 256;  // this also ends a recursive function's description
  static constexpr size_t kMostCodes = 4096;
  static constexpr int kComplex = 5;  // DLPack's code. It does not show a conjugate view

  bool add(PyObject* value) {
    if (++count_ > kMostValues) return false;
    if (has_tensor_type(value)) return add_tensor(value);
    if (Encoding::is_sequence(value)) {
      bool is_added = to_.add(Encoding::kSequence) && to_.add(PySequence_Fast_GET_SIZE(value));
      for (Py_ssize_t i = 0; is_added && i < PySequence_Fast_GET_SIZE(value); ++i) {
        is_added = add(PySequence_Fast_GET_ITEM(value, i));
      }
      return is_added;
    }
    if (closure_rules.stateless.count(value)) return add_identity(value);
    return PyFunction_Check(value) ? add_function(value) : to_.add_value(value);
  }

  bool add_identity(PyObject* value) {
    return to_.add(Encoding::kObject) && to_.add_bytes(&value, sizeof value);
  }

  bool add_function(PyObject* function) {
    if (PyFunction_GetKwDefaults(function) || has_attributes(function)) return false;
    const ClosureRules::Code code = known_code(PyFunction_GetCode(function));
    const auto names = py::reinterpret_borrow<py::tuple>(code.names);
    to_.add(Encoding::kFunction);
    to_.add(code.serial);
    for (const py::handle name : names) {
      PyObject* const value = PyDict_GetItem(PyFunction_GetGlobals(function), name.ptr());
      if (!value && PySet_Contains(closure_rules.stateless_names, name.ptr()) != 1) return false;
      if (!(value ? add(value) : to_.add(Encoding::kAbsent))) return false;
    }
    if (PyObject* const cells = PyFunction_GetClosure(function)) {
      for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(cells); ++i) {
        PyObject* const value = PyCell_GET(PyTuple_GET_ITEM(cells, i));
        if (!value || !add(value)) return false;
      }
    }
    PyObject* const defaults = PyFunction_GetDefaults(function);
    return add(defaults ? defaults : Py_None);
  }

  bool add_tensor(PyObject* object) {
    dlpack::Tensor tensor;
    if (!read_ordinary(object, tensor) || tensor.type_code == kComplex || has_attributes(object)) {
      return false;
    }
    int64_t first = 0;  // one tensor under two names is not the same as two
    tensors.append(py::handle(object));
    while (PyList_GET_ITEM(tensors.ptr(), first) != object) ++first;
    const int64_t is_trained = read_flag(owned(PyObject_GetAttr(object, torch.requires_grad)));
    const int64_t facts[] = {Encoding::kTensor, first,       is_trained,         tensor.rank,
                             tensor.type_code,  tensor.bits, tensor.device_type, tensor.device_id};
    for (const int64_t fact : facts) to_.add(fact);
    for (int axis = 0; axis < tensor.rank; ++axis) {
      to_.add(tensor.shape[axis]);
      to_.add(tensor.strides[axis]);
    }
    return true;
  }

  // A private one does not count, since code that names it is not described.
  static bool has_attributes(PyObject* object) {
    const py::object attributes = owned(PyObject_GenericGetDict(object, nullptr));
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(attributes.ptr(), &at, &name, &value);) {
      const bool is_text = PyUnicode_Check(name) && PyUnicode_GET_LENGTH(name) > 0;
      if (!is_text || PyUnicode_READ_CHAR(name, 0) != '_') return true;
    }
    return false;
  }

  static ClosureRules::Code known_code(PyObject* code) {
    auto& codes = closure_rules.codes;
    if (const auto found = codes.find(code); found != codes.end()) return found->second;
    py::object names = owned(PyObject_CallOneArg(closure_rules.names_in, code));
    if (codes.size() >= kMostCodes) {
      for (const auto& [old, known] : std::exchange(codes, {})) {
        Py_DECREF(old);
        Py_DECREF(known.names);
      }
    }
    return codes[Py_NewRef(code)] = {++closure_rules.serials, names.release().ptr()};
  }

  Encoding& to_;
  int count_ = 0;
};

}  // namespace fastattn::plans
