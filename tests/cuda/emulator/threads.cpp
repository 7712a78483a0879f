// Fibers and their scheduler. Each warp runs as far as it can before the next one starts, which is
// the order most likely to expose a missing barrier.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "machine.h"

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 67 * 1024;  // not a power of two, or the stacks share cache sets

enum class State { kAtInstruction, kAtBarrier, kFinished };

struct Fiber {
  jmp_buf resume;  // swapcontext would make a system call at every switch
  std::unique_ptr<char[]> stack;
  State state;
  Instruction instruction;
};

Fiber fibers[kMaxThreads];
jmp_buf scheduler;
const std::function<void()>* running_kernel;
int running_thread, running_block;
void* warp_operands[kLanes];
bool votes, last_votes;
std::string fault_message;
std::mt19937 shuffler;
std::string removed_file;
int removed_line;

void pause(State state) {
  Fiber& fiber = fibers[running_thread];
  fiber.state = state;
  if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    pause(State::kFinished);
    (*running_kernel)();
  }
}

[[noreturn]] void fail(const std::string& message) {
  throw std::runtime_error("emulated block " + std::to_string(running_block) + ", thread " +
                           std::to_string(running_thread) + ": " + message);
}

// Runs `jump`, which leaves for a fiber, until that fiber pauses.
template <class Jump>
__attribute__((noinline)) void visit(int thread, Jump jump) {
  running_thread = thread;
  if (!_setjmp(scheduler)) jump();
  if (!fault_message.empty()) fail(fault_message);
}

void create_fiber(int thread) {
  Fiber& fiber = fibers[thread];
  if (!fiber.stack) fiber.stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  visit(thread, [&] { setcontext(&context); });
}

std::vector<int> shuffled(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), shuffler);
  return order;
}

// Until it reaches a barrier or its end.
State run_warp(int warp) {
  const Fiber* lanes = fibers + warp * kLanes;
  const std::vector<int> order = shuffled(kLanes);
  for (;;) {
    for (const int lane : order) {
      visit(warp * kLanes + lane, [] { _longjmp(fibers[running_thread].resume, 1); });
    }
    const bool at_instruction = lanes[0].state == State::kAtInstruction;
    for (int lane = 1; lane < kLanes; ++lane) {
      if (lanes[lane].state != lanes[0].state ||
          (at_instruction && lanes[lane].instruction != lanes[0].instruction)) {
        fail("the lanes of a warp wait in different places");
      }
    }
    if (!at_instruction) return lanes[0].state;
    lanes[0].instruction(warp_operands);
  }
}

void run_block(int warps) {
  for (;;) {
    int finished = 0;
    votes = false;
    for (const int warp : shuffled(warps)) finished += run_warp(warp) == State::kFinished;
    if (finished == warps) return;
    if (finished > 0) fail("some warps wait at a barrier that others never reach");
    last_votes = votes;
  }
}

}  // namespace

void run_grid(int blocks, int threads, int shared_bytes, const std::function<void()>& kernel) {
  if (blocks < 1 || threads < 1 || threads > kMaxThreads || threads % kLanes) {
    throw std::runtime_error("the launch has no blocks, or a bad number of threads");
  }
  if (shared_bytes > kSharedLimit) throw std::runtime_error("too much shared memory");
  running_kernel = &kernel;
  fault_message.clear();
  for (int thread = 0; thread < threads; ++thread) create_fiber(thread);
  for (const int block : shuffled(blocks)) {
    running_block = block;
    reset_block_memory(threads, shared_bytes);
    run_block(threads / kLanes);
  }
}

int thread_index() { return running_thread; }
int block_index() { return running_block; }

void fault(const char* message) {
  fault_message = message;
  _longjmp(scheduler, 1);
}

bool block_barrier(bool vote) {
  votes |= vote;
  pause(State::kAtBarrier);
  return last_votes;
}

void warp_instruction(Instruction instruction, void* operands) {
  fibers[running_thread].instruction = instruction;
  warp_operands[running_thread % kLanes] = operands;
  pause(State::kAtInstruction);
}

bool is_removed(Site site) { return site.line == removed_line && site.file == removed_file; }

EMULATOR_CONTROL void seed_order(unsigned seed) { shuffler.seed(seed); }

// Line 0 puts it back.
EMULATOR_CONTROL void remove_call(const char* file, int line) {
  removed_file = file;
  removed_line = line;
}

}  // namespace emulator
