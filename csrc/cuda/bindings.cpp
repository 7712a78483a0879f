// The extension fastattn._cuda. fastattn/backends/cuda.py is its only caller.
#include <pybind11/pybind11.h>

#include "common/from_python.h"
#include "cuda/launch/kernels.h"

namespace fastattn::gpu {
namespace {

using Object = py::handle;

// (device, architecture, stream)
Queue read_queue(const py::tuple& fields) {
  return {fields[0].cast<int>(), fields[1].cast<int>(), fields[2].cast<uintptr_t>()};
}

Cells read_cells(const py::tuple& maps) { return {read_view(maps[0]), read_view(maps[1])}; }

template <class Arguments>
void run(const py::tuple& queue, const Arguments& arguments) {
  const Queue target = read_queue(queue);
  const py::gil_scoped_release unlocked;  // a launch waits when the stream is full
  launch(target, arguments);
}

void bind_questions(py::module_& module) {
  module.attr("CELL_SIDE") = kCellSide;
  module.attr("DECODE_TILE") = kDecodeTile;
  module.def("architecture", [](int device) { return describe_device(device).architecture; });
  module.def("decode_capacity", [](int device, int head_dim) {
    return decode_capacity(describe_device(device), head_dim_bucket(head_dim));
  });
  module.def("forward_tiles", [](py::tuple queue, py::tuple problem) {
    const Problem p = read_problem(problem);
    const Shape shape = forward_shape(head_dim_bucket(p), !is_plain(p), read_queue(queue).turing());
    return py::make_tuple(is_plain(p) ? "plain" : "general", shape.rows, shape.columns);
  });
}

void bind_launches(py::module_& module) {
  module.def("scan", [](py::tuple queue, Object table, Object cells) {
    run(queue, Scan{read_view(table), read_view(cells)});
  });
  module.def("count_tiles", [](py::tuple queue, py::tuple problem, py::tuple cells, int rows,
                               int columns, Object counts) {
    run(queue, TileCount{read_problem(problem), read_cells(cells), rows, columns,
                         read_pointer<int>(counts)});
  });
  module.def("forward",
             [](py::tuple queue, py::tuple problem, py::tuple cells, Object out, Object stats) {
               run(queue, Forward{read_problem(problem), read_cells(cells), read_view(out),
                                  read_pointer<float>(stats)});
             });
  module.def("decode", [](py::tuple queue, py::tuple problem, Object out, Object stats, int splits,
                          Object partials) {
    run(queue, Decode{read_problem(problem), read_view(out), read_pointer<float>(stats), splits,
                      read_pointer<float>(partials)});
  });
  module.def("row_terms", [](py::tuple queue, py::tuple problem, Object out, Object d_out,
                             Object d_lse, Object stats, Object terms) {
    run(queue,
        Preparation{read_problem(problem), read_view(out), read_view(d_out), read_view(d_lse),
                    read_pointer<float>(stats), read_pointer<RowTerms>(terms)});
  });
  module.def("query_gradients", [](py::tuple queue, py::tuple problem, py::tuple cells,
                                   Object d_out, Object terms, Object d_q, Object d_bias,
                                   Object d_relative_bias, bool deterministic) {
    run(queue, QueryGradients{read_problem(problem), read_cells(cells), read_view(d_out),
                              read_pointer<RowTerms>(terms), read_view(d_q), read_view(d_bias),
                              read_view(d_relative_bias), deterministic});
  });
  module.def("key_gradients", [](py::tuple queue, py::tuple problem, py::tuple cells, Object d_out,
                                 Object terms, Object d_k, Object d_v) {
    run(queue, KeyGradients{read_problem(problem), read_cells(cells), read_view(d_out),
                            read_pointer<RowTerms>(terms), read_view(d_k), read_view(d_v)});
  });
}

}  // namespace
}  // namespace fastattn::gpu

PYBIND11_MODULE(_cuda, module) {
  fastattn::gpu::bind_questions(module);
  fastattn::gpu::bind_launches(module);
}
