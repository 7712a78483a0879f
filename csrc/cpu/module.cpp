// fastattn._cpu: reads the arguments of a call, picks the kernels, and runs them without the GIL.
#include <pybind11/pybind11.h>

#include <chrono>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "common/from_python.h"
#include "cpu/api.h"
#include "cpu/runtime/processor.h"
#include "cpu/runtime/runtime.h"

namespace py = pybind11;

namespace fastattn::cpu {
namespace {

struct InstructionSet {
  const Kernels *general, *bf16, *fp64;
};

// Best first. Each starts as a copy of the one before it, for the dtypes it does no better.
std::vector<InstructionSet> find_instruction_sets() {
  std::vector<InstructionSet> sets{
      {&portable::kKernels, &portable::kKernels, &portable_fp64::kKernels}};
  [[maybe_unused]] const Processor processor = detect_processor();
  [[maybe_unused]] const auto add = [&](const Kernels& kernels) {
    sets.insert(sets.begin(), {&kernels, &kernels, sets.front().fp64});
  };
#ifdef FASTATTN_HAS_NEON
  add(neon::kKernels);
#endif
#ifdef FASTATTN_HAS_AVX2
  if (processor.avx2) add(avx2::kKernels);
#endif
#ifdef FASTATTN_HAS_AVX2_FP64
  if (processor.avx2) sets.front().fp64 = &avx2_fp64::kKernels;
#endif
#ifdef FASTATTN_HAS_AVX512
  if (processor.avx512) add(avx512::kKernels);
#endif
#ifdef FASTATTN_HAS_AVX512_BF16
  if (processor.avx512_bf16) sets.front().bf16 = &avx512_bf16::kKernels;
#endif
  return sets;
}

const std::vector<InstructionSet> kInstructionSets = find_instruction_sets();

const Kernels& kernels_for(const std::string& name, DType dtype) {
  for (const InstructionSet& set : kInstructionSets) {
    if (name != set.general->instruction_set) continue;
    return *(dtype == DType::kFloat64    ? set.fp64
             : dtype == DType::kBFloat16 ? set.bf16
                                         : set.general);
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

// (problem, out, stats, address of the tiles, whether they are scanned, threads)
Call read_call(py::handle object) {
  Fields fields(object);
  return {read_problem(fields.next()),           read_view(fields.next()), read_view(fields.next()),
          read_pointer<TileScan>(fields.next()), bool(fields.integer()),   int(fields.integer())};
}

py::tuple instruction_sets() {
  py::list names;
  for (const InstructionSet& set : kInstructionSets) names.append(set.general->instruction_set);
  return py::tuple(names);
}

int64_t scan_bytes(py::handle mask, py::handle bias) {
  return (scanned_tiles(read_view(mask)) + scanned_tiles(read_view(bias))) * sizeof(TileScan);
}

void forward(const std::string& set, const py::tuple& fields) {
  const Call call = read_call(fields);
  const py::gil_scoped_release unlocked;
  kernels_for(set, call.problem.q.dtype).forward(call);
}

void backward(const std::string& set, const py::tuple& fields, const py::tuple& views) {
  const Call call = read_call(fields);
  Gradients g;
  Fields gradients(views);
  for (View* view : {&g.d_out, &g.d_lse, &g.q, &g.k, &g.v, &g.bias, &g.relative_bias, &g.delta}) {
    *view = read_view(gradients.next());
  }
  const py::gil_scoped_release unlocked;
  kernels_for(set, call.problem.q.dtype).backward(call, g);
}

std::tuple<const char*, double, bool> describe(const std::string& set, const py::tuple& fields) {
  const Call call = read_call(fields);
  const py::gil_scoped_release unlocked;
  const Kernels& kernels = kernels_for(set, call.problem.q.dtype);
  const Description found = kernels.describe(call);
  return {kernels.instruction_set, found.skipped, found.decodes};
}

// In GFLOP/s, over some milliseconds.
double fma_rate(const std::string& set, int threads) {
  const Kernels& kernels = kernels_for(set, DType::kFloat32);
  const py::gil_scoped_release unlocked;
  std::vector<double> operations(32 * size_t(threads));
  const auto start = std::chrono::steady_clock::now();
  parallel_for(threads, int64_t(operations.size()),
               [&](int64_t job, int) { operations[job] = kernels.multiply_add(100'000); });
  const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
  return operations[0] * double(operations.size()) / time.count();
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.attr("TILE") = py::make_tuple(kQueryTile, kKeyTile);
  module.def("instruction_sets", instruction_sets);
  module.def("scan_bytes", scan_bytes);
  module.def("forward", forward);
  module.def("backward", backward);
  module.def("describe", describe);
  module.def("fma_rate", fma_rate);
}

}  // namespace fastattn::cpu
