// A module's fingerprint changes whenever anything is set on it or below it, so that what was found
// out about a module can be trusted for as long as it stays. fastattn/layers/fusing.py is the
// caller.
#pragma once

#include <cstring>
#include <vector>

#include "plans/tensors.h"

namespace fastattn::plans {

// Shows a visitor each object that a module holds, and each number of its parameters' layout. A
// visitor gives false to stop the walk.
template <class Visitor>
class Walk {
 public:
  // The tuple of names is (forward, config, the parameters' table, the children's, the attribute to
  // leave out, then the other tables to look into).
  Walk(py::handle names, Visitor& visitor) : names_(names.ptr()), visit_(visitor) {}

  bool module(PyObject* object, int depth = 0) {
    PyObject* const type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    if (object == Py_None) return true;
    // Its `__dict__` may lie before it.
    visit_.reads(reinterpret_cast<const char*>(object) - 32, 96);
    if (!visit_(type)) return false;
    if (depth > kDeepest || !visit_(or_none(PyObject_GetAttr(type, name(0))).ptr())) return false;
    // Python gives a class a new version when anything is set on it or on a base.
    if (!visit_(int64_t(Py_TYPE(object)->tp_version_tag))) return false;
    const py::object state = owned(PyObject_GenericGetDict(object, nullptr));
    const auto entry = [&](int index) { return PyDict_GetItem(state.ptr(), name(index)); };
    const auto any = [](PyObject*) { return true; };
    if (!each_value(state.ptr(), any, entry(4))) return false;
    for (int i = 5; i < PyTuple_GET_SIZE(names_); ++i) {
      if (!each_value(entry(i), any)) return false;
    }
    if (PyObject* config = entry(1); config && config != config_ && config != Py_None) {
      const py::object settings = or_none(PyObject_GenericGetDict(config_ = config, nullptr));
      if (!each_value(settings.ptr(), any)) return false;
    }
    return each_value(entry(2), [&](PyObject* parameter) { return layout(parameter); }) &&
           each_value(entry(3), [&](PyObject* child) { return module(child, depth + 1); });
  }

 private:
  static constexpr int kDeepest = 16;  // a module may be its own descendant

  // A scripted module's class has no `forward`, and a config need not have a `__dict__`.
  static py::object or_none(PyObject* found) {
    if (!found) PyErr_Clear();
    return found ? owned(found) : py::none();
  }

  PyObject* name(int index) const { return PyTuple_GET_ITEM(names_, index); }

  template <class F>
  bool each_value(PyObject* table, F look_into, PyObject* left_out = nullptr) {
    if (!table || !PyDict_Check(table)) return visit_(int64_t(-1));
    const auto* dict = reinterpret_cast<const PyDictObject*>(table);
    visit_.reads(dict, 1);
    visit_.reads(dict->ma_keys, PyDict_GET_SIZE(table) ? 96 + 24 * PyDict_GET_SIZE(table) : 0);
    visit_.reads(dict->ma_values, 8 * PyDict_GET_SIZE(table));
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(table, &at, &key, &value);) {
      if (value == left_out && value != Py_None) continue;
      if (!visit_(key) || !visit_(value) || !look_into(value)) return false;
    }
    return visit_(int64_t(0));
  }

  // `.data =` and `.to()` keep the parameter, and change these.
  bool layout(PyObject* parameter) {
    dlpack::Tensor tensor;
    visit_.reads(parameter, 1);
    if (!read_strided(parameter, tensor)) return visit_(int64_t(-1));
    visit_.reads(reinterpret_cast<const char*>(tensor.shape) - 64, 192);  // torch's record of it
    bool goes_on = visit_(int64_t(reinterpret_cast<intptr_t>(tensor.data) + tensor.byte_offset)) &&
                   visit_(int64_t(tensor.device_type << 16 | tensor.type_code << 8 | tensor.bits));
    for (int axis = 0; axis < tensor.rank; ++axis) {
      goes_on = goes_on && visit_(tensor.shape[axis]) && visit_(tensor.strides[axis]);
    }
    return goes_on;
  }

  PyObject *const names_, *config_ = nullptr;
  Visitor& visit_;
};

inline void prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
  __builtin_prefetch(address);
#endif
}

inline py::bytes as_bytes(const std::vector<int64_t>& words) {
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
}

// Takes (module, names). Gives None for a module that has no fingerprint. Or else it gives the
// words of the walk, the cache lines that it reads, and the objects whose addresses are among the
// words: while they are held, no other can take their place.
inline py::object fingerprint(const py::handle* arguments) {
  struct {
    std::vector<int64_t> words, lines;
    py::list objects;
    bool operator()(int64_t word) { return words.push_back(word), true; }
    bool operator()(PyObject* object) {
      objects.append(object);
      return (*this)(int64_t(reinterpret_cast<intptr_t>(object)));
    }
    void reads(const void* first, int64_t bytes) {
      for (int64_t byte = 0; first && byte < bytes; byte += 64) {
        lines.push_back(reinterpret_cast<intptr_t>(first) + byte);
      }
    }
  } record;
  if (!Walk(arguments[1], record).module(arguments[0].ptr())) return py::none();
  return py::make_tuple(as_bytes(record.words), as_bytes(record.lines), record.objects);
}

// Takes (module, names, what `fingerprint` gave).
inline py::object has_fingerprint(const py::handle* arguments) {
  if (!PyTuple_Check(arguments[2].ptr())) return py::bool_(false);
  PyObject *const words = PyTuple_GET_ITEM(arguments[2].ptr(), 0), *const lines = PyTuple_GET_ITEM(
                                                                       arguments[2].ptr(), 1);
  // The weights have flushed the caches since the last call, and the walk would miss them one by
  // one.
  for (Py_ssize_t at = 0; at < PyBytes_GET_SIZE(lines); at += sizeof(int64_t)) {
    int64_t address;
    std::memcpy(&address, PyBytes_AS_STRING(lines) + at, sizeof address);
    prefetch(reinterpret_cast<const void*>(intptr_t(address)));
  }
  struct {
    const char *next, *end;
    bool operator()(int64_t word) {
      return next != end &&
             std::memcmp((next += sizeof word) - sizeof word, &word, sizeof word) == 0;
    }
    bool operator()(PyObject* object) {
      return (*this)(int64_t(reinterpret_cast<intptr_t>(object)));
    }
    void reads(const void*, int64_t) {}
  } compare{PyBytes_AS_STRING(words), PyBytes_AS_STRING(words) + PyBytes_GET_SIZE(words)};
  return py::bool_(Walk(arguments[1], compare).module(arguments[0].ptr()) &&
                   compare.next == compare.end);
}

// Takes a tuple of ordinary matrices. The number changes with any edit that torch counts. It does
// not count those through `.data`, so the first and last entries of each matrix go into the number
// too.
inline py::object stamp(const py::handle* arguments) {
  constexpr int kRuns = 2, kElements = 16;
  static PyObject* const version = PyUnicode_InternFromString("_version");
  static PyObject* const is_inference = PyUnicode_InternFromString("is_inference");
  uint64_t hash = 0;
  const auto mix = [&](uint64_t word) { hash = (hash ^ hash >> 29 ^ word) * 0x9E3779B97F4A7C15; };
  for (const py::handle object : py::reinterpret_borrow<py::tuple>(arguments[0])) {
    const dlpack::Tensor tensor = read_tensor(object);
    if (tensor.rank != 2) throw py::type_error("expected a matrix");
    if (!read_flag(call_method(object, is_inference))) {
      mix(read_integer(owned(PyObject_GetAttr(object.ptr(), version))));
    }
    const char* data = static_cast<const char*>(tensor.data) + tensor.byte_offset;
    const int64_t size = tensor.bits / 8, span = span_of(tensor);
    mix(reinterpret_cast<uintptr_t>(data)), mix(tensor.type_code << 8 | tensor.bits);
    for (int axis = 0; axis < 2; ++axis) mix(tensor.shape[axis]), mix(tensor.strides[axis]);
    const int64_t count = span < kElements ? span : kElements;
    for (int run = 0; run < kRuns; ++run) {
      const char* first = data + (span - count) * run / (kRuns - 1) * size;
      for (int64_t byte = 0; byte + 4 <= count * size; byte += 4) {
        uint32_t word;
        std::memcpy(&word, first + byte, sizeof word);
        mix(word);
      }
    }
  }
  return py::int_(hash);
}

}  // namespace fastattn::plans
