// Threads and memory. These are compiled for the baseline instruction set, and so the kernels need
// nothing of the standard library that the linker could share between instruction sets.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastattn::cpu {

constexpr int kCacheLine = 64;
constexpr size_t kScratchBytes = size_t(16) << 20;  // address space: little of it is ever touched

// Allocates memory that is aligned to a cache line. Throws std::bad_alloc.
void* allocate(int64_t count, size_t size);
void release(void* memory);

// Asks for huge pages under a large result, whose page faults can cost more than its sums.
void prefer_huge_pages(void* memory, int64_t bytes);

// Memory of the calling thread that lasts until its job ends.
void* take_scratch(size_t bytes);

// Gives back, when it ends, the scratch that its thread has taken since it began.
class ScratchScope {
 public:
  ScratchScope();
  ScratchScope(const ScratchScope&) = delete;
  ~ScratchScope();

 private:
  size_t used_;
};

// Throws std::out_of_range.
[[noreturn]] void report_score_fault();

// Jobs flush denormal results to zero. This turns that off for the thread's remaining jobs.
void keep_denormals();

// Turns flushing on or off, and gives whether it was on.
bool flush_denormals(bool flush);

// How many jobs this process has run, which tests compare with the work.
int64_t jobs_run();

// Two functions of torch's stable C interface. Each gives 0 for success.
struct ThreadPool {
  int32_t (*size)(uint32_t* threads);
  int32_t (*for_ranges)(int64_t begin, int64_t end, int64_t grain,
                        void (*f)(int64_t begin, int64_t end, void* context), void* context);
};

// Jobs run on this pool. Only a call that asks for more threads than it has starts its own.
void use_pool(ThreadPool pool);

using Job = void (*)(const void* closure, int64_t index, int thread);

// Runs `count` jobs. Each thread starts on its own run of neighbouring jobs, and then steals from
// the others'. No thread has a number above that of the last job. If a job throws, so does this.
void run_jobs(int threads, int64_t count, Job job, const void* closure);

template <class F>
void parallel_for(int threads, int64_t count, const F& f) {
  const Job job = [](const void* closure, int64_t index, int thread) {
    (*static_cast<const F*>(closure))(index, thread);
  };
  run_jobs(threads, count, job, &f);
}

}  // namespace fastattn::cpu
