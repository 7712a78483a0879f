// A module's fingerprint changes whenever anything is set on it or below it, so that what was found
// out about a module can be trusted for as long as it stays. fastattn/layers/fusing.py is the
// caller.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "plans/tensors.h"

namespace fastattn::plans {

inline int64_t word_of(const void* address) { return reinterpret_cast<intptr_t>(address); }

// Calls f with each number of a tensor's layout, which `.data =` and `.to()` change.
template <class F>
void for_each_word_of_layout(const dlpack::Tensor& tensor, F f) {
  f(word_of(tensor.data) + int64_t(tensor.byte_offset));
  f(tensor.rank << 24 | tensor.device_type << 16 | tensor.type_code << 8 | tensor.bits);
  for (int axis = 0; axis < tensor.rank; ++axis) f(tensor.shape[axis]), f(tensor.strides[axis]);
}

// Calls f with the address and the size of a matrix's first entries, and of its last.
template <class F>
void for_each_end(const dlpack::Tensor& tensor, F f) {
  const char* data = static_cast<const char*>(tensor.data) + tensor.byte_offset;
  const int64_t size = tensor.bits / 8, span = span_of(tensor), count = std::min<int64_t>(span, 16);
  f(data, count * size), f(data + (span - count) * size, count * size);
}

// Calls f with numbers that change with any edit that torch counts. It counts none through `.data`
// or to an inference tensor, so the matrix's first and last entries are among them.
template <class F>
void for_each_word_of_edits(py::handle matrix, const dlpack::Tensor& tensor, bool has_version,
                            F f) {
  if (has_version) f(read_integer(owned(PyObject_GetAttr(matrix.ptr(), torch.version))));
  for_each_end(tensor, [&](const char* first, int64_t bytes) {
    for (int64_t byte = 0; byte < bytes; byte += 8) {
      int64_t word = 0;
      std::memcpy(&word, first + byte, std::min<int64_t>(bytes - byte, 8));
      f(word);
    }
  });
}

inline bool has_version(py::handle tensor) {
  return !read_flag(call_method(tensor, torch.is_inference));
}

// Takes an ordinary matrix, and gives a hash of its layout and its edits.
inline py::object stamp(const py::handle* arguments) {
  uint64_t hash = 0;
  const auto mix = [&](uint64_t word) { hash = (hash ^ hash >> 29 ^ word) * 0x9E3779B97F4A7C15; };
  const dlpack::Tensor tensor = read_tensor(arguments[0]);
  for_each_word_of_layout(tensor, mix);
  for_each_word_of_edits(arguments[0], tensor, has_version(arguments[0]), mix);
  return py::int_(hash);
}

// The tree is walked once, for flat lists of what to read. A check reads those again, so it looks
// up no name, and can prefetch: the weights have flushed the caches since the last one.
class Fingerprint {
 public:
  // Keeps alive all but the root whose address is in the lists, so that none is used again. The
  // `__dict__`s are not in it, and are read only once their owners have given them again.
  py::list objects;

  // `names` are (forward, config, the parameters' table, the children's, an attribute that the root
  // will get and that is left out, then the other tables to look into). With `watches_edits`, the
  // parameters must be ordinary ones on the CPU, and edits to the matrices count too.
  Fingerprint(py::handle root, py::handle names, bool watches_edits)
      : names_(names.ptr()), watches_edits_(watches_edits) {
    objects.append(names);
    is_finite_ = add_module(root.ptr(), 0);
    if (is_finite_) read(root.ptr(), [&](int64_t word) { words_.push_back(word); }, is_finite_);
  }

  bool is_finite() const { return is_finite_; }

  bool matches(PyObject* root) const {
#ifdef __GNUC__
    for (const char* line : lines_) __builtin_prefetch(line);
#endif
    const int64_t *next = words_.data(), *const end = next + words_.size();
    bool is_same = true;
    const auto compare = [&](int64_t word) { is_same = is_same && next != end && *next++ == word; };
    return read(root, compare, is_same) && is_same && next == end;
  }

 private:
  static constexpr int kDeepest = 16;  // a module may be its own descendant

  struct Owner {
    PyObject *object, *state;  // the root's object is null
    PyTypeObject* type;
  };
  struct Parameter {
    PyObject* object;
    bool is_watched, has_version;
  };

  // Calls f with each word. False if an owner has another class or `__dict__`. Once f has cleared
  // `goes_on`, no matrix's memory is read.
  template <class F>
  bool read(PyObject* root, F f, const bool& goes_on) const {
    for (const Owner& owner : owners_) {
      PyObject* const object = owner.object ? owner.object : root;
      if (Py_TYPE(object) != owner.type || state_of(object) != owner.state) return false;
    }
    for (PyTypeObject* type : types_) {
      // Python gives a class a new version when anything is set on it or on a base. It may have run
      // out of them, and a scripted module's class has no `forward`.
      f(word_of(or_none(PyObject_GetAttr(reinterpret_cast<PyObject*>(type), name(0))).ptr()));
      f(type->tp_version_tag);
    }
    PyObject* const left_out = PyDict_GetItem(owners_[0].state, name(4));
    for (PyObject* table : tables_) {
      for_each_entry(table, [&](PyObject* key, PyObject* value) {
        if (value != left_out) f(word_of(key)), f(word_of(value));
      });
      f(0);
    }
    for (const Parameter& parameter : parameters_) {
      dlpack::Tensor tensor;
      const bool is_strided = read_strided(parameter.object, tensor);
      f(is_strided);
      if (!is_strided) continue;
      for_each_word_of_layout(tensor, f);
      if (parameter.is_watched && goes_on) {
        for_each_word_of_edits(parameter.object, tensor, parameter.has_version, f);
      }
    }
    return true;
  }

  bool add_module(PyObject* module, int depth) {
    if (module == Py_None) return true;
    if (depth > kDeepest) return false;
    PyObject* const state = add_owner(module, depth == 0);
    if (!state) return false;
    if (std::find(types_.begin(), types_.end(), Py_TYPE(module)) == types_.end()) {
      types_.push_back(Py_TYPE(module));
      objects.append(or_none(PyObject_GetAttr(py::type::handle_of(module).ptr(), name(0))));
    }
    const auto entry = [&](int index) { return PyDict_GetItem(state, name(index)); };
    if (entry(1) && entry(1) != config_) add_owner(config_ = entry(1), false);
    for (int i = 2; i < PyTuple_GET_SIZE(names_); ++i) {
      if (i != 4) add_table(entry(i));
    }
    bool is_finite = true;
    for_each_entry(entry(2), [&](PyObject*, PyObject* parameter) { add_parameter(parameter); });
    for_each_entry(entry(3), [&](PyObject*, PyObject* child) {
      is_finite = is_finite && add_module(child, depth + 1);
    });
    return is_finite;
  }

  // Gives the object's `__dict__`, if it has one.
  PyObject* add_owner(PyObject* object, bool is_root) {
    PyObject* const state = state_of(object);
    owners_.push_back({is_root ? nullptr : object, state, Py_TYPE(object)});
    objects.append(py::type::handle_of(object));
    add_lines(reinterpret_cast<const char*>(object) - 32, 48);  // its `__dict__` may lie before it
    add_table(state);
    return state;
  }

  void add_table(PyObject* table) {
    if (!table || !PyDict_Check(table)) return;
    tables_.push_back(table);
    for_each_entry(
        table, [&](PyObject* key, PyObject* value) { objects.append(key), objects.append(value); });
    const auto* dict = reinterpret_cast<const PyDictObject*>(table);
    const int64_t size = PyDict_GET_SIZE(table);
    add_lines(dict, sizeof *dict);
    if (size) add_lines(dict->ma_keys, 96 + 24 * size), add_lines(dict->ma_values, 8 * size);
  }

  void add_parameter(PyObject* object) {
    dlpack::Tensor tensor;
    if (object == Py_None) return;
    const bool is_strided = read_strided(object, tensor);
    const bool is_watched = is_strided && watches_edits_ && tensor.rank == 2;
    parameters_.push_back({object, is_watched, is_watched && has_version(object)});
    add_lines(object, 32);
    if (is_strided)
      add_lines(reinterpret_cast<const char*>(tensor.shape) - 64, 192);  // torch's record
    if (is_watched)
      for_each_end(tensor, [&](const char* first, int64_t bytes) { add_lines(first, bytes); });
  }

  void add_lines(const void* first, int64_t bytes) {
    for (int64_t at = word_of(first) / 64 * 64; first && at < word_of(first) + bytes; at += 64) {
      const char* line = reinterpret_cast<const char*>(intptr_t(at));
      if (std::find(lines_.begin(), lines_.end(), line) == lines_.end()) lines_.push_back(line);
    }
  }

  template <class F>
  static void for_each_entry(PyObject* table, F f) {
    if (!table || !PyDict_Check(table) || PyDict_GET_SIZE(table) == 0) return;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(table, &at, &key, &value);) f(key, value);
  }

  // Borrowed from the object. A config need not have one.
  static PyObject* state_of(PyObject* object) {
    const py::object state = or_none(PyObject_GenericGetDict(object, nullptr));
    return state.is_none() ? nullptr : state.ptr();
  }

  static py::object or_none(PyObject* found) {
    if (!found) PyErr_Clear();
    return found ? owned(found) : py::none();
  }

  PyObject* name(int index) const { return PyTuple_GET_ITEM(names_, index); }

  PyObject *const names_, *config_ = nullptr;
  const bool watches_edits_;
  bool is_finite_;
  std::vector<Owner> owners_;
  std::vector<PyTypeObject*> types_;
  std::vector<PyObject*> tables_;
  std::vector<Parameter> parameters_;
  std::vector<const char*> lines_;  // of the processor's cache, which a check reads
  std::vector<int64_t> words_;
};

// Takes the three arguments of `Fingerprint`. Gives None for a module that has none.
inline py::object fingerprint(const py::handle* arguments) {
  auto found = std::make_unique<Fingerprint>(arguments[0], arguments[1], read_flag(arguments[2]));
  if (!found->is_finite()) return py::none();
  // The list goes beside the capsule, where the garbage collector can see it.
  const py::list objects = std::move(found->objects);
  const py::capsule capsule(found.release(), [](void* x) { delete static_cast<Fingerprint*>(x); });
  return py::make_tuple(capsule, objects);
}

// Takes (module, what `fingerprint` gave).
inline py::object has_fingerprint(const py::handle* arguments) {
  if (!PyTuple_Check(arguments[1].ptr())) return py::bool_(false);
  const void* found = PyCapsule_GetPointer(PyTuple_GET_ITEM(arguments[1].ptr(), 0), nullptr);
  if (!found) throw py::error_already_set();
  return py::bool_(static_cast<const Fingerprint*>(found)->matches(arguments[0].ptr()));
}

}  // namespace fastattn::plans
