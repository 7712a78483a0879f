// Serves calls to the NEON kernels over standard input and output, for a run under qemu-user.
//
// tests/cpu/neon.py writes a `Request`, the number of its buffers, and for each its address in that
// process, its size and its bytes. The buffers are sent back.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "cpu/runtime/processor.h"
#include "request.h"

namespace fastattn::cpu {
namespace {

void read_bytes(void* to, size_t size) {
  if (fread(to, 1, size, stdin) != size) exit(0);
}

uint64_t read_word() {
  uint64_t word;
  read_bytes(&word, sizeof word);
  return word;
}

void serve_one() {
  constexpr size_t kWords = sizeof(Request) / sizeof(uint64_t);
  uint64_t theirs[kWords], ours[kWords];
  read_bytes(theirs, sizeof theirs);
  std::memcpy(ours, theirs, sizeof ours);
  std::vector<std::vector<char>> buffers(read_word());
  for (std::vector<char>& buffer : buffers) {
    const uint64_t address = read_word();
    buffer.resize(read_word());
    read_bytes(buffer.data(), buffer.size());
    // Any word that points into a buffer is a pointer, so no field needs naming here.
    for (size_t i = 0; i < kWords; ++i) {
      const uint64_t offset = theirs[i] - address;
      if (offset < buffer.size()) ours[i] = reinterpret_cast<uint64_t>(buffer.data() + offset);
    }
  }
  Request request;
  std::memcpy(&request, ours, sizeof request);
  request.call.has_dot_products &= detect_processor().neon_dot;
  if (request.kernel == Request::kForward) neon::kKernels.forward(request.call);
  if (request.kernel == Request::kBackward)
    neon::kKernels.backward(request.call, request.gradients);
  if (request.kernel == Request::kLinear) neon::kLayerKernels.linear(request.linear);
  if (request.kernel == Request::kMoveHeads) neon::kLayerKernels.move_heads(request.heads);
  for (const std::vector<char>& buffer : buffers) fwrite(buffer.data(), 1, buffer.size(), stdout);
  fflush(stdout);
}

}  // namespace
}  // namespace fastattn::cpu

int main() {
  for (;;) fastattn::cpu::serve_one();
}
