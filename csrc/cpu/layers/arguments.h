// Reads the calls of the layer kernels from Python, and is their only validator.
#pragma once

#include <array>
#include <string>

#include "common/from_python.h"
#include "cpu/api.h"
#include "cpu/layers/api.h"

namespace fastattn::cpu {

[[noreturn]] inline void refuse(const char* kind, const std::string& message) {
  const py::object error = py::module_::import("fastattn.core.errors").attr(kind);
  PyErr_SetString(error.ptr(), message.c_str());
  throw py::error_already_set();
}

// A CPU tensor of fp32, bf16 or fp16, or if allowed, int8.
struct Operand {
  const char* name;
  py::handle object;
  dlpack::Tensor tensor;

  Operand(const char* name, py::handle object, bool may_be_int8 = false)
      : name(name), object(object), tensor(read_tensor(object)) {
    if (tensor.device_type != dlpack::kCpu) refuse_shape("on the CPU");
    const bool is_float = (tensor.type_code == dlpack::kFloat && tensor.bits <= 32) ||
                          tensor.type_code == dlpack::kBFloat;
    if (!is_float && !(may_be_int8 && tensor.type_code == dlpack::kInt && tensor.bits == 8)) {
      refuse_dtype("float32, bfloat16 or float16");
    }
    for (int axis = 0; axis < tensor.rank; ++axis) {
      if (tensor.shape[axis] > kMaxLength) refuse_shape("at most 2**28 along each axis");
    }
  }

  int64_t size(int from_end) const { return tensor.shape[tensor.rank + from_end]; }

  [[noreturn]] void refuse_dtype(const std::string& wanted) const {
    refuse("ArgumentTypeError",
           std::string(name) + " must be " + wanted + ", not " + text("dtype"));
  }

  [[noreturn]] void refuse_shape(const std::string& wanted) const {
    refuse("ArgumentValueError", std::string(name) + " must be " + wanted + ", not " +
                                     text("shape") + " on " + text("device"));
  }

  // As a matrix, with all but the last axis for its rows. False if they are not evenly spaced.
  bool as_rows(View& view) const {
    view = {data_of(tensor), dtype_of(tensor), {1, 1, 1, size(-1)}, {}};
    view.stride[3] = size(-1) == 1 ? 1 : tensor.strides[tensor.rank - 1];
    for (int axis = tensor.rank - 2; axis >= 0; --axis) {
      if (view.size[2] == 1) view.stride[2] = tensor.strides[axis];
      const bool follows = tensor.strides[axis] == view.size[2] * view.stride[2];
      if (tensor.shape[axis] > 1 && view.size[2] > 0 && view.size[3] > 0 && !follows) return false;
      view.size[2] *= tensor.shape[axis];
      if (view.size[2] > kMaxLength) refuse_shape("at most 2**28 rows");
    }
    return true;
  }

  // Those that are not evenly spaced are copied, and `keeper` then owns the copy.
  View rows(py::object& keeper) const {
    if (tensor.rank == 0) refuse_shape("(..., features)");
    View view;
    if (!as_rows(view)) Operand(name, keeper = object.attr("contiguous")()).as_rows(view);
    return view;
  }

 private:
  std::string text(const char* attribute) const { return py::str(object.attr(attribute)); }
};

// The members of a named tuple of fastattn/layers/description.py.
template <int kCount>
PyObject* const* members_of(py::handle tuple) {
  if (!PyTuple_Check(tuple.ptr()) || PyTuple_GET_SIZE(tuple.ptr()) != kCount) {
    throw py::type_error("the extension was built for another description: build it again");
  }
  return &PyTuple_GET_ITEM(tuple.ptr(), 0);
}

inline View read_vector(const char* name, py::handle object, int64_t entries) {
  View view;
  if (object.is_none()) return view;
  const Operand vector(name, object);
  if (vector.tensor.rank != 1 || vector.size(-1) != entries) {
    vector.refuse_shape("a vector of " + std::to_string(entries));
  }
  vector.as_rows(view);
  return view;
}

inline Norm read_norm(py::handle object, int64_t width) {
  if (object.is_none()) return {};
  PyObject* const* members = members_of<5>(object);
  return {true,
          read_flag(members[3]),
          read_vector("a norm's weight", members[0], width),
          read_vector("a norm's bias", members[1], width),
          read_real(members[2]),
          read_real(members[4])};
}

inline Weight read_weight(py::handle object, const View& x) {
  PyObject* const* members = members_of<3>(object);
  const Operand matrix("a weight", members[0], members[2] != Py_None);
  if (matrix.tensor.rank != 2 || matrix.size(-1) != x.size[3]) {
    matrix.refuse_shape("a matrix with the input's " + std::to_string(x.size[3]) + " columns");
  }
  Weight weight;
  matrix.as_rows(weight.matrix);
  weight.bias = read_vector("a bias", members[1], weight.features());
  weight.scales = read_vector("the scales", members[2], weight.features());
  if (members[2] == Py_None && weight.matrix.dtype != x.dtype) {
    matrix.refuse_dtype("of the input's dtype");
  }
  if (weight.bias && weight.bias.dtype != x.dtype) {
    Operand("a bias", members[1]).refuse_dtype("of the input's dtype");
  }
  return weight;
}

inline int bytes_of(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : dtype == DType::kInt8 ? 1 : 2;
}

// The entries of a view from `first` on, `count` of them, along an axis.
inline View narrowed(View view, int axis, int64_t first, int64_t count) {
  if (view) view.data = view.at<char>(0, 0, 0) + first * view.stride[axis] * bytes_of(view.dtype);
  view.size[axis] = count;
  return view;
}

inline Weight half_of(const Weight& weight, int index) {
  const int count = weight.features() / 2, first = index * count;
  return {narrowed(weight.matrix, 2, first, count), narrowed(weight.bias, 3, first, count),
          narrowed(weight.scales, 3, first, count)};
}

// Gives the width of the result.
inline int64_t read_weights(py::handle tuple, LinearCall& call) {
  const Py_ssize_t count = checked(PyTuple_Size(tuple.ptr()));
  if (count < 1 || count > LinearCall::kMostWeights) {
    refuse("ArgumentValueError", "a projection has from 1 to 4 weights");
  }
  Weight* weights = call.weights;
  int64_t width = 0;
  for (int i = 0; i < count; ++i) {
    weights[i] = read_weight(PyTuple_GET_ITEM(tuple.ptr(), i), call.x);
    width += weights[i].features();
  }
  call.weight_count = int(count);
  if (!call.is_gated) return width;
  if (count > 2 || width % 2 != 0 || (count == 2 && weights[0].features() != width / 2)) {
    refuse("ArgumentValueError", "a gate needs two weights of one shape, or one with two halves");
  }
  if (count == 1) weights[1] = half_of(weights[0], 1), weights[0] = half_of(weights[0], 0);
  return width / 2;
}

// The call of a `Projection` on x, but for its residual and the memory of its result.
inline LinearCall read_projection(py::handle projection, const View& x) {
  LinearCall call;
  call.x = x;
  PyObject* const* members = members_of<7>(projection);
  call.activation = Activation(read_integer(members[2]));
  call.is_gated = read_flag(members[3]);
  const int64_t width = read_weights(members[0], call);
  call.norm_before = read_norm(members[1], x.size[3]);
  call.gain = read_vector("the gain", members[4], width);
  call.norms_sum = members[6] != Py_None;
  if (call.norms_sum && members[5] != Py_None) {
    refuse("ArgumentValueError", "a projection has a norm of its result or of the sum, not both");
  }
  call.norm_after = read_norm(members[call.norms_sum ? 6 : 5], width);
  call.out = {nullptr, x.dtype, {1, 1, x.size[2], width}, {0, 0, width, 1}};
  return call;
}

// A new tensor with x's rows, whose memory goes to `result`.
inline py::object new_result(const Operand& x, View& result) {
  const py::tuple shape(x.tensor.rank);
  for (int axis = 0; axis < x.tensor.rank; ++axis) {
    shape[axis] = py::int_(axis + 1 < x.tensor.rank ? x.tensor.shape[axis] : result.size[3]);
  }
  static PyObject* const new_empty = PyUnicode_InternFromString("new_empty");
  const py::object out = owned(PyObject_CallMethodOneArg(x.object.ptr(), new_empty, shape.ptr()));
  result.data = data_of(read_tensor(out));
  return out;
}

// Takes (x, a `Projection`, the residual or None), and allocates the result.
class LinearArguments {
 public:
  LinearCall call;
  py::object out;

  explicit LinearArguments(const py::handle* arguments) {
    const Operand x("the input", arguments[0]);
    call = read_projection(arguments[1], x.rows(copies_[0]));
    if (!arguments[2].is_none()) {
      const Operand residual("the residual", arguments[2]);
      const int64_t* sizes = residual.tensor.shape;
      if (residual.tensor.rank != x.tensor.rank || residual.size(-1) != call.out.size[3] ||
          !std::equal(sizes, sizes + x.tensor.rank - 1, x.tensor.shape)) {
        residual.refuse_shape("of the result's shape");
      }
      call.residual = residual.rows(copies_[1]);
    }
    out = new_result(x, call.out);
  }

 private:
  py::object copies_[2];
};

inline View read_heads(const char* name, py::handle object, const View* like = nullptr,
                       bool may_be_int8 = false) {
  const Operand heads(name, object, may_be_int8);
  if (heads.tensor.rank != 4 || (heads.size(-1) > 1 && heads.tensor.strides[3] != 1)) {
    heads.refuse_shape("(batch, heads, tokens, head dim) with a last stride of 1");
  }
  const View view = read_view(object);
  if (like && (view.size[0] != like->size[0] || view.size[2] != like->size[2])) {
    heads.refuse_shape("of q's batch and tokens");
  }
  if (view.size[0] * view.size[2] > kMaxLength) heads.refuse_shape("at most 2**28 tokens");
  return view;
}

inline void read_rotary(py::handle object, HeadsCall& call) {
  PyObject* const* members = members_of<4>(object);
  const View &q = call.moves[0].from, &k = call.moves[1].from;
  const int64_t rotated = read_integer(members[2]);
  if (rotated < 0 || rotated % 2 != 0 || rotated > lesser(q.size[3], k.size[3]) ||
      rotated > kMaxHeadDim) {
    refuse("ArgumentValueError", "the rotated features must be even, and within a head");
  }
  call.rotated = int(rotated);
  call.is_interleaved = read_flag(members[3]);
  for (int i = 0; i < 2; ++i) {
    const Operand table(i == 0 ? "cos" : "sin", members[i]);
    if (table.tensor.rank != 3 || (table.size(-3) != 1 && table.size(-3) != q.size[0]) ||
        table.size(-2) != q.size[2] ||
        (table.size(-1) != rotated && table.size(-1) != rotated / 2)) {
      table.refuse_shape("(batch or 1, tokens, the rotated features or half as many)");
    }
    (i == 0 ? call.cos : call.sin) = read_view(members[i], "B.LD");
  }
  call.moves[0].rotates = call.moves[1].rotates = true;
}

inline const int64_t* read_places(py::handle object, int64_t count) {
  const dlpack::Tensor tensor = read_tensor(object);
  if (tensor.device_type != dlpack::kCpu || dtype_of(tensor) != DType::kInt64 || tensor.rank != 1 ||
      tensor.shape[0] != count || (count > 1 && tensor.strides[0] != 1)) {
    refuse("ArgumentValueError", "blocks and rows must be contiguous int64, one for each token");
  }
  return static_cast<const int64_t*>(data_of(tensor));
}

// An int8 cache's scales or offsets.
inline View read_floats(const char* name, py::handle object, std::array<int64_t, 4> sizes) {
  const Operand floats(name, object);
  const View view = read_view(object);
  if (view.dtype != DType::kFloat32) floats.refuse_dtype("float32");
  if (floats.tensor.rank != 4 || !std::equal(sizes.begin(), sizes.end(), view.size)) {
    floats.refuse_shape("fit for the cache");
  }
  return view;
}

inline void read_destination(py::handle object, HeadsCall& call) {
  PyObject* const* members = members_of<6>(object);
  const bool is_int8 = members[4] != Py_None;
  const int64_t batch = call.moves[0].from.size[0], tokens = call.moves[0].from.size[2];
  if (members[3] == Py_None) {
    call.first_row = read_integer(members[2]);
  } else {
    call.rows = read_places(members[2], batch * tokens);
    call.blocks = read_places(members[3], batch * tokens);
  }
  for (int i = 0; i < 2; ++i) {
    HeadsCall::Move& move = call.moves[i + 1];
    move.is_appended = true;
    move.to = read_heads("a cache", members[i], nullptr, is_int8);
    const int64_t* size = move.to.size;
    if (is_int8) {
      if (move.to.dtype != DType::kInt8) Operand("a cache", members[i]).refuse_dtype("int8");
      PyObject* const scales = members_of<2>(members[4])[i];
      move.scales = read_floats("the scales", scales, {size[0], size[1], size[2], 1});
    }
    if (is_int8 && i == 0 && members[5] != Py_None) {
      move.offsets = read_floats("the offsets", members[5], {batch, size[1], 1, size[3]});
    }
    bool fits = size[1] == move.from.size[1] && size[3] == move.from.size[3];
    if (!call.blocks) {
      fits &= batch <= size[0] && 0 <= call.first_row && call.first_row <= size[2] - tokens;
    }
    for (int64_t t = 0; call.blocks && t < batch * tokens; ++t) {
      fits &= 0 <= call.blocks[t] && call.blocks[t] < size[0];
      fits &= 0 <= call.rows[t] && call.rows[t] < size[2];
    }
    if (!fits) Operand("a cache", members[i], true).refuse_shape("fit for the new tokens' places");
  }
}

// `steps` are a `Rotary`, the norms of q and k, and a `Destination`. Any may be None.
inline HeadsCall read_heads_call(const View (&qkv)[3], PyObject* const* steps) {
  HeadsCall call;
  for (int i = 0; i < 3; ++i) call.moves[i].from = call.moves[i].to = qkv[i];
  if (steps[0] != Py_None) read_rotary(steps[0], call);
  for (int i = 0; i < 2 && steps[1] != Py_None; ++i) {
    PyObject* const norm = members_of<2>(steps[1])[i];
    HeadsCall::Move& move = call.moves[i];
    // A weight as wide as all the heads asks for one norm over them.
    const int64_t all = move.from.size[1] * move.from.size[3];
    move.norms_all_heads = read_view(members_of<5>(norm)[0], "...D").size[3] == all;
    move.norm = read_norm(norm, move.norms_all_heads ? all : move.from.size[3]);
  }
  if (steps[2] != Py_None) read_destination(steps[2], call);
  return call;
}

// Takes ((q, k, v), the three steps).
inline HeadsCall read_heads_call(const py::handle* arguments) {
  PyObject* const* qkv = members_of<3>(arguments[0]);
  const View q = read_heads("q", qkv[0]);
  PyObject* const steps[] = {arguments[1].ptr(), arguments[2].ptr(), arguments[3].ptr()};
  return read_heads_call({q, read_heads("k", qkv[1], &q), read_heads("v", qkv[2], &q)}, steps);
}

}  // namespace fastattn::cpu
