// Runs the small kernel that the first argument names, with the second as the seed. Each prints
// what it saw, or the fault that stopped it.
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>

#include "cuda/hardware/hardware.cuh"

extern "C" void allow_memory(uintptr_t begin, size_t size);
extern "C" void seed_order(unsigned seed);

using namespace fastattn::gpu;

namespace {

constexpr int kSharedBytes = 256;
alignas(16) float numbers[8] = {1, 2, 3, 4, 5, 6, 7, 8};

void show(SharedAddress offset) {
  std::printf("%g ", fabsf(load_shared<float>(shared_memory() + offset)));
}

void fresh_memory() {
  if (thread_index() != 0) return;
  show(0);
  store_shared(shared_memory(), 1.f);
}

void two_groups() {
  if (thread_index() != 0 || block_index() != 0) return;
  store_shared(shared_memory(), 9.f);
  copy_async(shared_memory(), numbers, true);
  commit_copies();
  copy_async(shared_memory() + 16, numbers + 4, true);
  commit_copies();
  copy_async(shared_memory() + 32, nullptr, false);
  show(0);
  wait_for_copies<1>();
  show(0), show(16);
  wait_for_copies<0>();
  show(16), show(32);
  commit_copies();
  wait_for_copies<0>();
  show(32);
}

const std::map<std::string, void (*)()> kKernels = {
    {"fresh_memory", fresh_memory},
    {"two_groups", two_groups},
    {"order", [] { std::printf("%d ", block_index() * 64 + thread_index()); }},
    {"misaligned_shared", [] { load_shared<Chunk>(shared_memory() + 8); }},
    {"misaligned_global", [] { copy_async(shared_memory(), numbers + 1, true); }},
    {"past_shared", [] { store_shared(shared_memory() + kSharedBytes, 0.f); }},
    {"past_global", [] { load_global(numbers + 8); }},
    {"half_a_warp", [] { thread_index() % 2 ? sync_warp() : void(); }},
    {"half_a_block", [] { thread_index() < 32 ? sync_block() : void(); }},
};

}  // namespace

int main(int, char** arguments) {
  seed_order(std::stoi(arguments[2]));
  allow_memory(reinterpret_cast<uintptr_t>(numbers), sizeof numbers);
  try {
    emulator::run_grid(2, 64, kSharedBytes, kKernels.at(arguments[1]));
  } catch (const std::runtime_error& fault) {
    std::printf("%s", fault.what());
  }
}
