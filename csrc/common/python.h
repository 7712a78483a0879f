// Thin helpers over Python's C API, for calls that take less time than pybind11's own dispatch.
#pragma once

#include <pybind11/pybind11.h>

#include "common/dlpack.h"

namespace fastattn {

namespace py = pybind11;

// Takes over a new reference, or throws the error that is set.
inline py::object owned(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

template <class T>
T checked(T value) {
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

inline int64_t read_integer(py::handle value) { return checked(PyLong_AsLongLong(value.ptr())); }
inline double read_real(py::handle value) { return checked(PyFloat_AsDouble(value.ptr())); }
inline bool read_flag(py::handle value) { return checked(PyObject_IsTrue(value.ptr())); }

// torch's DLPack API. Not a function's static, whose lock could deadlock with the GIL that an
// import releases.
inline const dlpack::ExchangeApi* exchange_api = nullptr;

// Reads a strided tensor with memory of its own. For anything else it gives false, with a Python
// error set.
inline bool try_read_tensor(py::handle object, dlpack::Tensor& tensor) {
  if (!exchange_api) {
    const py::object capsule =
        py::module_::import("torch").attr("Tensor").attr("__dlpack_c_exchange_api__");
    auto* api = static_cast<const dlpack::ExchangeApi*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (!api) throw py::error_already_set();
    while (api && api->major != dlpack::kMajorVersion) api = api->older;
    if (!api) throw py::import_error("this torch does not offer version 1 of DLPack");
    exchange_api = api;
  }
  return exchange_api->tensor_from_object(object.ptr(), &tensor) == 0;
}

inline dlpack::Tensor read_tensor(py::handle object) {
  dlpack::Tensor tensor;
  if (!try_read_tensor(object, tensor)) throw py::error_already_set();
  return tensor;
}

template <class F>
auto without_gil(F f) {
  const py::gil_scoped_release unlocked;
  return f();
}

// Adds `function`, which takes its `kCount` arguments as an array, to a module.
template <py::object (*function)(const py::handle*), int kCount>
void define_fast(py::module_& module, const char* name) {
  const auto call = [](PyObject*, PyObject* const* objects, Py_ssize_t count) -> PyObject* {
    try {
      if (count != kCount) throw py::type_error("wrong number of arguments");
      py::handle arguments[kCount];
      for (int i = 0; i < kCount; ++i) arguments[i] = objects[i];
      return function(arguments).release().ptr();
    } catch (const std::exception&) {
      py::detail::translate_exception(std::current_exception());
      return nullptr;
    }
  };
  static PyMethodDef definition{name, PyCFunction(reinterpret_cast<void (*)()>(+call)),
                                METH_FASTCALL, nullptr};
  module.attr(name) = owned(PyCFunction_New(&definition, nullptr));
}

}  // namespace fastattn
