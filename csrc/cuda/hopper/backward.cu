#include "cuda/hopper/backward.cuh"
#include "cuda/hopper/launch.cuh"

namespace fastattn::gpu::hopper {
namespace {

template <class T, int kDim>
void run(const Queue& queue, const Backward& t) {
  const Problem& p = t.problem;
  using Kernel = BackwardKernel<T, kDim>;
  const Workspace<kDim> workspace(p, t.workspace);
  const int row_blocks = p.batch * p.heads * ceil_div(p.max_q, Kernel::kQueries);
  const RowArguments<kDim> rows{t, workspace};
  launch_kernel<hopper_prepare_rows<T, kDim>>(queue, row_blocks, kRowThreads, 0, rows);

  const int64_t head_bytes =
      int64_t(p.max_q) * p.group_size() * kDim * (2 * sizeof(Element) + sizeof(float));
  const BackwardArguments<kDim> arguments{
      tensor_map(p.q, Kernel::kQueries),
      tensor_map(p.k, Kernel::kKeys),
      tensor_map(p.v, Kernel::kKeys),
      tensor_map(t.d_out, Kernel::kQueries),
      p,
      t.d_k,
      t.d_v,
      workspace,
      make_schedule(p, p.kv_heads, ceil_div(p.max_k, Kernel::kKeys), head_bytes, workspace.counter),
      float(p.scale),
      float(p.scale) * kLog2e};
  launch_persistent<hopper_backward<Kernel>, Kernel>(queue, arguments);
  launch_kernel<hopper_finish_rows<T, kDim>>(queue, row_blocks, kRowThreads, 0, rows);
}

}  // namespace

int64_t workspace_bytes(const Problem& p) {
  return padded_head_dim(p) == 64 ? Workspace<64>::bytes(p) : Workspace<128>::bytes(p);
}

void launch(const Queue& queue, const Backward& call) {
  for_instantiation(call.problem, [&](auto element, auto dim) {
    run<decltype(element), decltype(dim)::value>(queue, call);
  });
}

}  // namespace fastattn::gpu::hopper
