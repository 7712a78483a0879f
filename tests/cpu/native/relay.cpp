// Stands in for the kernels on the host, and hands each call to tests/cpu/neon.py as bytes.
#include "cpu/api.h"
#include "cpu/runtime/processor.h"
#include "request.h"

namespace fastattn::cpu {
namespace {

void (*send)(const void* request, int64_t size);

void relay(const Request& request) { send(&request, sizeof request); }

}  // namespace

extern "C" __attribute__((visibility("default"))) void set_sender(decltype(send) sender) {
  send = sender;
}

Processor detect_processor() {
  Processor found;
  found.neon_dot = true;
  return found;
}

const Kernels neon::kKernels{
    "neon", [](const AttentionCall& call) { relay({Request::kForward, call}); },
    [](const AttentionCall& call, const Gradients& g) { relay({Request::kBackward, call, g}); }};
const LayerKernels neon::kLayerKernels{
    [](const LinearCall& call) { relay({Request::kLinear, {}, {}, call}); },
    [](const HeadsCall& call) { relay({Request::kMoveHeads, {}, {}, {}, call}); }};
const LayerKernels portable::kLayerKernels{};
const Kernels portable::kKernels{"portable"};
const Kernels portable_fp64::kKernels = portable::kKernels;

}  // namespace fastattn::cpu
