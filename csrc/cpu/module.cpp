// fastattn._cpu: reads the arguments of a call, picks the kernels, and runs them without the GIL.
#include <pybind11/pybind11.h>

#include <chrono>
#include <deque>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "common/from_python.h"
#include "cpu/api.h"
#include "cpu/append.h"
#include "cpu/layers/whole_layer.h"
#include "cpu/program.h"
#include "cpu/runtime/processor.h"
#include "cpu/runtime/runtime.h"
#include "cpu/runtime/torch_pool.h"

namespace fastattn::cpu {
namespace {

struct InstructionSet {
  const Kernels *general, *bf16, *fp64;
  const LayerKernels* layers;
  bool has_dot_products = false;  // of integers
};

// Tests and benchmarks change these, to reach every integer kernel on one processor.
bool uses_dot_products = true, rounds_at_any_size = false;

// The instruction sets that can run here, best first. Each inherits the kernels of the next for the
// dtypes that it does no better.
std::vector<InstructionSet> find_instruction_sets() {
  std::vector<InstructionSet> sets{{&portable::kKernels, &portable::kKernels,
                                    &portable_fp64::kKernels, &portable::kLayerKernels}};
  [[maybe_unused]] const Processor processor = detect_processor();
  [[maybe_unused]] const auto add = [&](const Kernels& kernels, const LayerKernels& layers,
                                        bool has_dot_products) {
    sets.insert(sets.begin(), {&kernels, &kernels, sets.front().fp64, &layers, has_dot_products});
  };
#ifdef FASTATTN_HAS_NEON
  add(neon::kKernels, neon::kLayerKernels, processor.neon_dot);
#endif
#ifdef FASTATTN_HAS_AVX2
  if (processor.avx2) add(avx2::kKernels, avx2::kLayerKernels, processor.avx_vnni);
#endif
#ifdef FASTATTN_HAS_AVX2_FP64
  if (processor.avx2) sets.front().fp64 = &avx2_fp64::kKernels;
#endif
#ifdef FASTATTN_HAS_AVX512
  if (processor.avx512) add(avx512::kKernels, avx512::kLayerKernels, processor.avx512_vnni);
#endif
#ifdef FASTATTN_HAS_AVX512_BF16
  if (processor.avx512_bf16) sets.front().bf16 = &avx512_bf16::kKernels;
#endif
  return sets;
}

const std::vector<InstructionSet> kInstructionSets = find_instruction_sets();

const InstructionSet& instruction_set(std::string_view name) {
  for (const InstructionSet& set : kInstructionSets) {
    if (name == set.general->instruction_set) return set;
  }
  throw std::invalid_argument("this processor cannot run " + std::string(name));
}

// Picks the kernels for a call, and tells the call what they may use.
const Kernels& kernels_for(py::handle name, AttentionCall& call) {
  const InstructionSet& set = instruction_set(name.cast<std::string_view>());
  const Problem& p = call.problem;
  call.has_dot_products = set.has_dot_products && uses_dot_products;
  call.rounds_at_any_size = rounds_at_any_size;
  if (p.q.dtype == DType::kFloat64) return *set.fp64;
  // A bf16 dot product is as fast as one of 16-bit integers, so only 8 bits beat it.
  const bool wants_int8 = p.precision == Precision::kInt8 && call.has_dot_products;
  if (p.k.dtype != DType::kBFloat16) return *set.general;
  return *(wants_int8 && set.bf16 != set.general && set.general->rounds(call) ? set.general
                                                                              : set.bf16);
}

// (problem, out, stats, tiles, whether they are scanned, threads)
AttentionCall read_call(const py::handle* arguments) {
  AttentionCall call;
  call.problem = read_problem(arguments[0]);
  call.out = read_view(arguments[1]);
  call.stats = read_view(arguments[2]);
  call.tiles = read_pointer<TileScan>(arguments[3]);
  call.scanned = read_flag(arguments[4]);
  call.threads = int(read_integer(arguments[5]));
  return call;
}

py::tuple instruction_sets() {
  py::list names;
  for (const InstructionSet& set : kInstructionSets) names.append(set.general->instruction_set);
  return py::tuple(names);
}

py::object scan_bytes(const py::handle* problem) {
  return py::int_(scanned_tiles(read_problem(*problem)) * sizeof(TileScan));
}

// (instruction set, the six of `read_call`)
py::object forward(const py::handle* arguments) {
  AttentionCall call = read_call(arguments + 1);
  const Kernels& kernels = kernels_for(arguments[0], call);
  without_gil([&] { kernels.forward(call); });
  return py::none();
}

// As `forward`, and then the five of `FlashStep`. It gives whether the step had room.
py::object flash_step(const py::handle* arguments) {
  AttentionCall call = read_call(arguments + 1);
  const FlashStep step(arguments + 7, call);
  if (!without_gil([&] { return step.append(call.threads); })) return py::bool_(false);
  const Kernels& kernels = kernels_for(arguments[0], call);
  without_gil([&] { kernels.forward(call); });
  return py::bool_(true);
}

// As `forward`, and then contiguous room for the probabilities. `out` may be None.
py::object weights(const py::handle* arguments) {
  AttentionCall call = read_call(arguments + 1);
  call.weights = read_view(arguments[7]);
  const Kernels& kernels = kernels_for(arguments[0], call);
  without_gil([&] { kernels.forward(call); });
  return py::none();
}

// As `forward`, and then the nine members of `Gradients`.
py::object backward(const py::handle* arguments) {
  AttentionCall call = read_call(arguments + 1);
  const Kernels& kernels = kernels_for(arguments[0], call);
  const py::handle* views = arguments + 7;
  Gradients g;
  g.d_out = read_view(views[0]);
  g.d_lse = read_view(views[1], "BHL.");
  g.q = read_view(views[2]);
  g.k = read_view(views[3]);
  g.v = read_view(views[4]);
  g.bias = read_view(views[5]);
  g.relative_bias = read_view(views[6], ".H.N");
  g.delta = read_view(views[7], "BHL.");
  g.score_floats = read_view(views[8], "..NN");
  without_gil([&] { kernels.backward(call, g); });
  return py::none();
}

// As `forward`.
py::object describe(const py::handle* arguments) {
  AttentionCall call = read_call(arguments + 1);
  const Kernels& kernels = kernels_for(arguments[0], call);
  const KernelDescription found = without_gil([&] { return kernels.describe(call); });
  return py::make_tuple(kernels.instruction_set, found.skipped, found.decodes,
                        int(found.precision));
}

// (instruction set, threads, the three of `LinearArguments`)
py::object linear(const py::handle* arguments) {
  const InstructionSet& set = instruction_set(arguments[0].cast<std::string_view>());
  LinearArguments read(arguments + 2);
  read.call.threads = int(read_integer(arguments[1]));
  read.call.has_dot_products = set.has_dot_products && uses_dot_products;
  without_gil([&] { set.layers->linear(read.call); });
  return read.out;
}

// (instruction set, threads, the four of `read_heads_call`)
py::object move_heads(const py::handle* arguments) {
  const InstructionSet& set = instruction_set(arguments[0].cast<std::string_view>());
  HeadsCall call = read_heads_call(arguments + 2);
  call.threads = int(read_integer(arguments[1]));
  without_gil([&] { set.layers->move_heads(call); });
  return py::none();
}

// (instruction set, threads, x, a step of `WholeLayer` for each layer). It gives each one's output.
py::object run_layers(const py::handle* arguments) {
  const InstructionSet& set = instruction_set(arguments[0].cast<std::string_view>());
  const int threads = int(read_integer(arguments[1]));
  const py::tuple steps = owned(PySequence_Tuple(arguments[3].ptr()));
  const auto attention_kernels = [&](AttentionCall& call) {
    return &kernels_for(arguments[0], call);
  };
  Workspace workspace;
  std::deque<WholeLayer> layers;
  py::list outputs;
  py::handle x = arguments[2];
  for (const py::handle step : steps) {
    x = layers.emplace_back(x, step, workspace, attention_kernels).out;
    outputs.append(x);
  }
  const bool has_dot_products = set.has_dot_products && uses_dot_products;
  without_gil([&] {
    for (WholeLayer& layer : layers) layer.run(*set.layers, threads, has_dot_products);
  });
  return outputs;
}

// Measures the multiply-add rate in GFLOP/s, over some milliseconds.
double fma_rate(const std::string& set, int threads) {
  const Kernels& kernels = *instruction_set(set).general;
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
  use_pool(find_torch_pool());
  module.attr("TILE") = py::make_tuple(kQueryTile, kKeyTile);
  module.attr("OPERATIONS") = py::str(kOperationNames).attr("split")();
  module.def("instruction_sets", instruction_sets);
  define_fast<scan_bytes, 1>(module, "scan_bytes");
  define_fast<forward, 7>(module, "forward");
  define_fast<flash_step, 12>(module, "flash_step");
  define_fast<weights, 8>(module, "weights");
  define_fast<backward, 16>(module, "backward");
  define_fast<append, 9>(module, "append");
  define_fast<describe, 7>(module, "describe");
  define_fast<linear, 5>(module, "linear");
  define_fast<move_heads, 6>(module, "move_heads");
  define_fast<run_layers, 4>(module, "run_layers");
  module.def("fma_rate", fma_rate);
  module.def("jobs_run", jobs_run);
  module.def("set_integer_rules", [](bool dot_products, bool at_any_size) {
    uses_dot_products = dot_products;
    rounds_at_any_size = at_any_size;
  });
}

}  // namespace fastattn::cpu
