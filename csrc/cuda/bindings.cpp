// The extension fastattn._cuda. fastattn/backends/cuda.py is its only caller.
#include <pybind11/pybind11.h>

#include "common/from_python.h"
#include "cuda/launch/arguments.h"

namespace fastattn::gpu {
namespace {

using Object = py::handle;

// (device, architecture, stream)
Queue read_queue(const py::tuple& fields) {
  return {fields[0].cast<int>(), fields[1].cast<int>(), fields[2].cast<uintptr_t>()};
}

BlockMask read_block_mask(const Problem& p, Object scan) {
  void* memory = read_pointer<void>(scan);
  return memory ? ScanBuffers(p, memory).block_mask : BlockMask{};
}

template <class Arguments>
void run(const py::tuple& queue, const Arguments& arguments) {
  const Queue target = read_queue(queue);
  const py::gil_scoped_release unlocked;  // a launch waits when the stream is full
  launch(target, arguments);
}

void bind_questions(py::module_& module) {
  module.attr("DECODE_TILE") = kDecodeTile;
  module.def("architecture", [](int device) { return describe_device(device).architecture; });
  module.def("decode_capacity", [](int device, int head_dim) {
    return decode_capacity(describe_device(device), decode_bucket(head_dim));
  });
  module.def("forward_tiles", [](py::tuple queue, py::tuple problem) {
    const Problem p = read_problem(problem);
    const bool general = needs_general_variant(p);
    const Shape shape = forward_shape(head_dim_bucket(p), general, read_queue(queue).turing());
    return py::make_tuple(general ? "general" : "plain", shape.rows, shape.columns);
  });
  module.def("scan_bytes",
             [](py::tuple problem) { return ScanBuffers(read_problem(problem), nullptr).bytes; });
  module.def("query_sums_size", [](py::tuple queue, py::tuple problem) {
    return query_sums_size(read_problem(problem), read_queue(queue).turing());
  });
}

void bind_launches(py::module_& module) {
  module.def("scan", [](py::tuple queue, py::tuple problem, Object scan) {
    const Problem p = read_problem(problem);
    run(queue, Scan{.problem = p, .buffers = ScanBuffers(p, read_pointer<void>(scan))});
  });
  module.def("count_tiles", [](py::tuple queue, py::tuple problem, Object scan, int rows,
                               int columns, Object counts) {
    const Problem p = read_problem(problem);
    run(queue, TileCount{.problem = p,
                         .block_mask = read_block_mask(p, scan),
                         .rows = rows,
                         .columns = columns,
                         .counts = read_pointer<int>(counts)});
  });
  module.def("forward",
             [](py::tuple queue, py::tuple problem, Object scan, Object out, Object stats) {
               const Problem p = read_problem(problem);
               run(queue, Forward{.problem = p,
                                  .block_mask = read_block_mask(p, scan),
                                  .out = read_view(out),
                                  .stats = read_pointer<float>(stats)});
             });
  module.def("decode", [](py::tuple queue, py::tuple problem, Object out, Object stats, int splits,
                          Object partials) {
    run(queue, Decode{.problem = read_problem(problem),
                      .out = read_view(out),
                      .stats = read_pointer<float>(stats),
                      .splits = splits,
                      .partials = read_pointer<float>(partials)});
  });
  module.def("row_terms", [](py::tuple queue, py::tuple problem, Object out, Object d_out,
                             Object d_lse, Object stats, Object terms, Object d_q_sums) {
    run(queue, BackwardStart{.problem = read_problem(problem),
                             .out = read_view(out),
                             .d_out = read_view(d_out),
                             .d_lse = read_view(d_lse, "BHL."),
                             .stats = read_pointer<float>(stats),
                             .terms = read_pointer<RowTerms>(terms),
                             .d_q_sums = read_pointer<float>(d_q_sums)});
  });
  module.def("query_gradients",
             [](py::tuple queue, py::tuple problem, Object scan, Object d_out, Object terms,
                Object d_q, Object d_bias, Object d_relative_bias) {
               const Problem p = read_problem(problem);
               run(queue, QueryGradients{.problem = p,
                                         .block_mask = read_block_mask(p, scan),
                                         .d_out = read_view(d_out),
                                         .terms = read_pointer<RowTerms>(terms),
                                         .d_q = read_view(d_q),
                                         .d_bias = read_view(d_bias),
                                         .d_relative_bias = read_view(d_relative_bias)});
             });
  module.def("key_gradients", [](py::tuple queue, py::tuple problem, Object scan, Object d_out,
                                 Object terms, Object d_k, Object d_v, Object d_q_sums) {
    const Problem p = read_problem(problem);
    run(queue, KeyGradients{.problem = p,
                            .block_mask = read_block_mask(p, scan),
                            .d_out = read_view(d_out),
                            .terms = read_pointer<RowTerms>(terms),
                            .d_k = read_view(d_k),
                            .d_v = read_view(d_v),
                            .d_q_sums = read_pointer<float>(d_q_sums)});
  });
  module.def("round_query_sums",
             [](py::tuple queue, py::tuple problem, Object d_q_sums, Object d_q) {
               run(queue, BackwardEnd{.problem = read_problem(problem),
                                      .d_q_sums = read_pointer<float>(d_q_sums),
                                      .d_q = read_view(d_q)});
             });
}

}  // namespace
}  // namespace fastattn::gpu

PYBIND11_MODULE(_cuda, module) {
  fastattn::gpu::bind_questions(module);
  fastattn::gpu::bind_launches(module);
}
