// Reads tensors and problems from Python's objects, which must outlive what is read from them.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "common/problem.h"
#include "common/python.h"

namespace fastattn {

inline DType dtype_of(const dlpack::Tensor& tensor) {
  const auto is = [&](int code, int bits) {
    return tensor.type_code == code && tensor.bits == bits && tensor.lanes == 1;
  };
  if (is(dlpack::kFloat, 32)) return DType::kFloat32;
  if (is(dlpack::kFloat, 16)) return DType::kFloat16;
  if (is(dlpack::kBFloat, 16)) return DType::kBFloat16;
  if (is(dlpack::kFloat, 64)) return DType::kFloat64;
  if (is(dlpack::kBool, 8)) return DType::kBool;
  if (is(dlpack::kInt, 8)) return DType::kInt8;
  if (is(dlpack::kUInt, 8)) return DType::kUInt8;
  if (is(dlpack::kInt, 32)) return DType::kInt32;
  if (is(dlpack::kInt, 64)) return DType::kInt64;
  throw py::type_error("the kernels have no dtype with DLPack code " +
                       std::to_string(tensor.type_code) + " and " + std::to_string(tensor.bits) +
                       " bits");
}

inline void* data_of(const dlpack::Tensor& tensor) {
  return tensor.data ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr;
}

// The first element of a contiguous tensor, or null for None.
template <class T>
T* read_pointer(py::handle object) {
  return object.is_none() ? nullptr : static_cast<T*>(data_of(read_tensor(object)));
}

// Reads a tensor as a view, and None as no view. `axes` has a dot for each of the view's four axes
// that the tensor lacks. A matrix, or a stack of them, broadcasts over the leading axes that it
// lacks as well.
inline View read_view(py::handle object, const char* axes = "BHLD") {
  View view;
  if (object.is_none()) return view;
  const dlpack::Tensor tensor = read_tensor(object);
  const int rank = 4 - int(std::count(axes, axes + 4, '.'));
  const int first = rank == 4 && tensor.rank >= 2 ? 4 - tensor.rank : 0;
  if (first < 0 || tensor.rank + first != rank) {
    throw py::value_error("a tensor of rank " + std::to_string(tensor.rank) + " for axes " + axes);
  }
  view.data = data_of(tensor);
  view.dtype = dtype_of(tensor);
  for (int axis = 0, source = 0; axis < 4; ++axis) {
    view.size[axis] = 1;
    if (axis < first || axes[axis] == '.') continue;
    view.size[axis] = tensor.shape[source];
    view.stride[axis] = tensor.strides[source++] * (view.size[axis] != 1);
  }
  return view;
}

// The fields that kernels see in another form than Python's.
struct Offset {
  Problem& p;
};
struct DropoutRate {
  Problem& p;
};
struct EncodedProgram {
  View& view;
};
struct Ignored {};

// Calls f(name, member) for every field of the table in fastattn/core/problem.py.
template <class F>
void for_each_field(Problem& p, F f) {
  f("q", p.q);
  f("k", p.k);
  f("v", p.v);
  f("bias", p.bias);
  f("relative_bias", p.relative_bias);
  f("sinks", p.sinks);
  f("alibi_slopes", p.alibi_slopes);
  f("mask", p.mask);
  f("k_scales", p.k_scales);
  f("v_scales", p.v_scales);
  f("seed", p.seed);
  f("q_lengths", p.q_lengths);
  f("kv_lengths", p.kv_lengths);
  f("q_offsets", p.q_offsets);
  f("cu_seqlens_q", p.cu_seqlens_q);
  f("cu_seqlens_k", p.cu_seqlens_k);
  f("page_table", p.page_table);
  f("batch", p.batch);
  f("max_q", p.max_q);
  f("max_k", p.max_k);
  f("q_offset", Offset{p});
  f("left", p.left);
  f("right", p.right);
  f("scale", p.scale);
  f("softcap", p.softcap);
  f("dropout_p", DropoutRate{p});
  f("dropout_q_origin", p.dropout_q_origin);
  f("dropout_k_origin", p.dropout_k_origin);
  f("backend", Ignored{});
  f("deterministic", p.deterministic);
  f("precision", p.precision);
  f("mask_cells", p.mask_cells);
  f("mask_bits", p.mask_bits);
  f("score_program", EncodedProgram{p.score_program});
  f("score_constants", p.score_constants);
  f("score_floats", p.score_floats);
  f("score_integers", p.score_integers);
}

inline void read_field(py::handle value, const char* axes, View& to) {
  if (!value.is_none()) to = read_view(value, axes);
}

inline void read_field(py::handle value, const char*, const int64_t*& to) {
  if (value.is_none()) return;
  const dlpack::Tensor tensor = read_tensor(value);
  if (tensor.type_code != dlpack::kInt || tensor.bits != 64) {
    throw py::type_error("the kernels take lengths, offsets and pages as int64");
  }
  to = static_cast<const int64_t*>(data_of(tensor));
}

// Integers, flags and enumerations.
template <class T>
void read_field(py::handle value, const char*, T& to) {
  to = T(read_integer(value));
}

inline void read_field(py::handle value, const char*, double& to) { to = read_real(value); }

inline void read_field(py::handle value, const char*, Offset& to) {
  to.p.align_ends = value.is_none();
  if (!to.p.align_ends) to.p.q_offset = int(read_integer(value));
}

// Derives the threshold and the factor as fastattn/core/dropout.py does.
inline void read_field(py::handle value, const char*, DropoutRate& to) {
  const double rate = read_real(value), top = 2147483648.0;
  to.p.dropout_threshold = uint32_t(lesser(std::nearbyint(rate * top), top - 1));
  to.p.keep_scale = rate < 1 ? 1 / (1 - rate) : 0;
}

inline void read_field(py::handle value, const char*, Precision& to) {
  if (!PyUnicode_Check(value.ptr())) return;
  if (PyUnicode_CompareWithASCIIString(value.ptr(), "high") == 0) to = Precision::kHigh;
  if (PyUnicode_CompareWithASCIIString(value.ptr(), "int8") == 0) to = Precision::kInt8;
}

inline void read_field(py::handle value, const char*, EncodedProgram& to) {
  read_field(value, "..NN", to.view);
}

inline void read_field(py::handle, const char*, Ignored&) {}

struct FieldPlace {
  Py_ssize_t index;  // in Python's tuple
  std::string axes;
};

// In the order of `for_each_field`.
inline std::vector<FieldPlace> field_places;

// Reads Python's field table. It refuses one with other fields than this build, so that none is
// ignored in silence.
inline void read_field_table() {
  const py::dict table = py::module_::import("fastattn.core.problem").attr("FIELDS");
  const py::list names(table);
  const char* stale = "the extension was built for other fields than Problem has: build it again";
  std::vector<FieldPlace> places;
  Problem unused;
  for_each_field(unused, [&](const char* name, auto&&) {
    if (!table.contains(name)) throw py::import_error(stale);
    places.push_back({names.attr("index")(name).cast<Py_ssize_t>(),
                      table[name].attr("axes").cast<std::string>()});
  });
  if (places.size() != table.size()) throw py::import_error(stale);
  field_places = std::move(places);
}

inline Problem read_problem(py::handle object) {
  if (field_places.empty()) read_field_table();
  PyObject* const tuple = object.ptr();
  if (!PyTuple_Check(tuple) || size_t(PyTuple_GET_SIZE(tuple)) != field_places.size()) {
    throw py::type_error("expected a Problem");
  }
  Problem p;
  const FieldPlace* place = field_places.data();
  for_each_field(p, [&](const char*, auto&& member) {
    read_field(PyTuple_GET_ITEM(tuple, place->index), place->axes.c_str(), member);
    ++place;
  });
  const auto is_float = [](const View& view) { return view.dtype < DType::kBool; };
  const DType stored = p.k_scales ? DType::kInt8 : p.q.dtype;
  if (!is_float(p.q) || !is_float(p.bias) || p.k.dtype != stored || p.v.dtype != stored ||
      (p.mask && p.mask.dtype != DType::kBool) || !is_float(p.score_floats) ||
      (p.mask_cells &&
       (p.mask_cells.dtype != DType::kInt32 || p.mask_bits.dtype != DType::kInt32))) {
    throw py::type_error(
        "the kernels take q, k and v of one float dtype, or k and v as int8 with scales, and a "
        "bool mask");
  }
  p.heads = int(p.q.size[1]);
  p.kv_heads = int(p.k.size[1]);
  p.head_dim = int(p.q.size[3]);
  p.value_dim = int(p.v.size[3]);
  return p;
}

}  // namespace fastattn
