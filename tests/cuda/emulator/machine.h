// A strict model of a GPU on the host. A block's threads are fibers, which take turns in an order
// shuffled by seed. Whatever hardware leaves undefined is made to go wrong here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace emulator {

constexpr int kLanes = 32;
constexpr int kArchitecture = EMULATED_ARCHITECTURE;
constexpr int kSharedLimit = kArchitecture < 80 ? 64 * 1024 : 99 * 1024;

// The place of a call in the kernels' source.
struct Site {
  const char* file;
  int line;

  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

// threads.cpp

// Throws std::runtime_error if a thread faults.
void run_grid(int blocks, int threads, int shared_bytes, const std::function<void()>& kernel);
int thread_index();
int block_index();
[[noreturn]] void fault(const char* message);

// Returns whether any thread of the block voted yes.
bool block_barrier(bool vote);

// Waits for all 32 lanes, then runs `instruction` once, on the operands of them all.
using Instruction = void (*)(void* const (&operands)[kLanes]);
void warp_instruction(Instruction instruction, void* operands);

// Whether a test has taken this barrier or wait out.
bool is_removed(Site site);

// memory.cpp

void reset_block_memory(int threads, int shared_bytes);
// These check alignment and bounds.
void* global_bytes(const void* address, size_t size);
void* shared_bytes(uint32_t address, size_t size);
uint32_t shared_start();

// The target holds NaN from now until the wait. A null source gives zeros.
void start_copy(uint32_t target, const void* source);
void commit_copies();
void wait_for_copies(int pending_groups);

// instructions.cpp

uint32_t ballot(bool vote);
uint32_t shuffle(uint32_t value, int source_lane);
uint32_t warp_min(uint32_t value);
void sync_warp();
void load_matrices(uint32_t (&registers)[4], uint32_t row, bool transposed);
// m16n8k8 or m16n8k16.
void mma(float (&c)[4], const uint32_t* a, const uint32_t* b, int depth, bool is_half);
float half_to_float(uint16_t bits);
float bfloat16_to_float(uint16_t bits);
uint16_t float_to_half(float value);

}  // namespace emulator

// For ctypes.
#define EMULATOR_CONTROL extern "C" __attribute__((visibility("default")))
