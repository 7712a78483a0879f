#include "cuda/hopper/forward.cuh"
#include "cuda/hopper/launch.cuh"

namespace fastattn::gpu::hopper {
namespace {

template <class T, int kDim, int kConsumers, int kKeys>
void run(const Queue& queue, const Forward& call) {
  const Problem& p = call.problem;
  using Kernel = ForwardKernel<T, kDim, kConsumers, kKeys>;
  const int64_t head_bytes = int64_t(p.max_k) * kDim * 2 * sizeof(Element) / p.group_size();
  const ForwardArguments arguments{
      tensor_map(p.q, Kernel::kQueries),
      tensor_map(p.k, kKeys),
      tensor_map(p.v, kKeys),
      call,
      make_schedule(p, p.heads, ceil_div(p.max_q, Kernel::kQueries), head_bytes + 1,
                    call.counter),
      float(p.scale),
      float(p.scale) * kLog2e};
  if (arguments.schedule.counter) {
    check(cudaMemsetAsync(call.counter, 0, sizeof(int), cudaStream_t(queue.stream)),
          "clear the tile counter");
  }
  launch_persistent<hopper_forward<Kernel>, Kernel>(queue, arguments);
}

}  // namespace

#ifndef C64
#define C64 3
#endif
#ifndef C128
#define C128 2
#endif
#ifndef N64
#define N64 128
#endif
#ifndef N128
#define N128 128
#endif
TileShape forward_tile(const Problem& p) { return {128, 128}; }

void launch(const Queue& queue, const Forward& call) {
  check(cudaSetDevice(queue.device), "select the device");
  for_instantiation(call.problem, [&](auto element, auto dim) {
    using T = decltype(element);
    if constexpr (dim == 64) {
      run<T, 64, C64, N64>(queue, call);
    } else {
      run<T, 128, C128, N128>(queue, call);
    }
  });
}

}  // namespace fastattn::gpu::hopper
