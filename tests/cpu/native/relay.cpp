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

const Kernels neon::kKernels{"neon", [](const Call& call) { relay({false, call, {}}); },
                             [](const Call& call, const Gradients& g) { relay({true, call, g}); }};
const Kernels portable::kKernels{"portable"};
const Kernels portable_fp64::kKernels = portable::kKernels;

}  // namespace fastattn::cpu
