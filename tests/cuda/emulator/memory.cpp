// Global memory, which is only the tensors that a call was given, shared memory, and copies
// between.
#include <cstring>
#include <vector>

#include "machine.h"

namespace emulator {
namespace {

constexpr int kCopyBytes = 16;
constexpr int kNaNByte = 0xFF;           // repeated, in fp16, bf16 and fp32 alike
constexpr uint32_t kSharedStart = 1024;  // hardware does not start at 0 either

struct Span {
  uintptr_t begin, end;
};

struct Copy {
  void* target;
  const void* source;
  int group;
};

struct CopyQueue {
  std::vector<Copy> copies;
  int committed = 0;
};

std::vector<Span> tensors;
alignas(kCopyBytes) char shared[kSharedLimit];
size_t shared_size;
std::vector<CopyQueue> queues;

}  // namespace

void reset_block_memory(int threads, int shared_bytes) {
  shared_size = shared_bytes;
  std::memset(shared, kNaNByte, shared_size);
  queues.resize(threads);
  for (CopyQueue& queue : queues) queue.copies.clear();
}

void* global_bytes(const void* address, size_t size) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  if (begin & (size - 1)) fault("misaligned global access");
  for (const Span& tensor : tensors) {
    if (tensor.begin <= begin && begin + size <= tensor.end) return const_cast<void*>(address);
  }
  fault("global access out of bounds");
}

void* shared_bytes(uint32_t address, size_t size) {
  if (address & (size - 1)) fault("misaligned shared access");
  if (address < kSharedStart || address - kSharedStart + size > shared_size) {
    fault("shared access out of bounds");
  }
  return shared + (address - kSharedStart);
}

uint32_t shared_start() { return kSharedStart; }

void start_copy(uint32_t target, const void* source) {
  CopyQueue& queue = queues[thread_index()];
  const Copy copy{shared_bytes(target, kCopyBytes),
                  source ? global_bytes(source, kCopyBytes) : nullptr, queue.committed};
  std::memset(copy.target, kNaNByte, kCopyBytes);
  queue.copies.push_back(copy);
}

void commit_copies() { ++queues[thread_index()].committed; }

void wait_for_copies(int pending_groups) {
  CopyQueue& queue = queues[thread_index()];
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end() && copy->group < queue.committed - pending_groups; ++copy) {
    if (copy->source) {
      std::memcpy(copy->target, copy->source, kCopyBytes);
    } else {
      std::memset(copy->target, 0, kCopyBytes);
    }
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

EMULATOR_CONTROL void allow_memory(uintptr_t begin, size_t size) {
  for (const Span& tensor : tensors) {
    if (tensor.begin == begin && tensor.end == begin + size) return;
  }
  tensors.push_back({begin, begin + size});
}

EMULATOR_CONTROL void forget_memory() { tensors.clear(); }

}  // namespace emulator
