// Reads the tuples that fastattn/backends/native.py writes.
#pragma once

#include <pybind11/pybind11.h>

#include "common/problem.h"

namespace fastattn {

template <class T>
T* read_pointer(pybind11::handle address) {
  return reinterpret_cast<T*>(address.cast<uintptr_t>());
}

// None, or (address, dtype, sizes, strides).
inline View read_view(pybind11::handle object) {
  View view;
  if (object.is_none()) return view;
  const auto fields = object.cast<pybind11::tuple>();
  view.data = read_pointer<void>(fields[0]);
  view.dtype = DType(fields[1].cast<int>());
  const auto sizes = fields[2].cast<pybind11::tuple>();
  const auto strides = fields[3].cast<pybind11::tuple>();
  for (int axis = 0; axis < 4; ++axis) {
    view.size[axis] = sizes[axis].cast<int64_t>();
    view.stride[axis] = view.size[axis] == 1 ? 0 : strides[axis].cast<int64_t>();
  }
  return view;
}

inline Problem read_problem(const pybind11::tuple& fields) {
  size_t index = 0;
  const auto next = [&] { return fields[index++]; };
  Problem p;
  for (View* view :
       {&p.q, &p.k, &p.v, &p.bias, &p.mask, &p.relative_bias, &p.sinks, &p.alibi_slopes}) {
    *view = read_view(next());
  }
  for (const int64_t** indices : {&p.seed, &p.q_lengths, &p.kv_lengths, &p.q_offsets,
                                  &p.cu_seqlens_q, &p.cu_seqlens_k, &p.page_table}) {
    *indices = read_pointer<const int64_t>(next());
  }
  for (int* value : {&p.batch, &p.max_q, &p.max_k, &p.q_offset, &p.left, &p.right}) {
    *value = next().cast<int>();
  }
  p.align_ends = next().cast<bool>();
  for (double* value : {&p.scale, &p.softcap, &p.keep_scale}) *value = next().cast<double>();
  for (uint32_t* value : {&p.dropout_threshold, &p.dropout_q_origin, &p.dropout_k_origin}) {
    *value = next().cast<uint32_t>();
  }
  p.heads = int(p.q.size[1]);
  p.kv_heads = int(p.k.size[1]);
  p.head_dim = int(p.q.size[3]);
  p.value_dim = int(p.v.size[3]);
  return p;
}

}  // namespace fastattn
