#include "cpu/runtime/runtime.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <iterator>
#include <new>
#include <stdexcept>
#include <thread>
#include <vector>

#if defined(__x86_64__) || defined(_M_X64)
#include <xmmintrin.h>
#endif

#ifdef __linux__
#include <sys/mman.h>
#endif

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace fastattn::cpu {
namespace {

// Flushes denormals to zero within its scope. Tiny probabilities make denormal products, which take
// some x86 processors a hundred cycles each.
class FlushDenormals {
#if defined(__x86_64__) || defined(_M_X64)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

struct Scratch {
  char* memory = nullptr;
  size_t used = 0;

  ~Scratch() { release(memory); }

  void reset(size_t kept = 0) {
    ASAN_POISON_MEMORY_REGION(memory + kept, used - kept);
    used = kept;
  }
};

thread_local Scratch scratch;
std::atomic<int64_t> job_count{0};
ThreadPool pool{};

bool pool_has(int threads) {
  uint32_t size = 0;
  return pool.size && pool.size(&size) == 0 && size >= uint32_t(threads);
}

// Runs `work` on torch's pool. A thread that is handed several numbers takes the first, and finds
// the others' jobs by itself.
template <class F>
void on_the_pool(int useful, F work) {
  const auto call = [](int64_t first, int64_t, void* f) { (*static_cast<F*>(f))(int(first)); };
  if (pool.for_ranges(0, useful, 1, call, &work) != 0) {
    throw std::runtime_error("torch could not run the kernel on its threads");
  }
}

template <class F>
void on_new_threads(int useful, const F& work) {
  std::vector<std::thread> team;
  try {
    for (int thread = 1; thread < useful; ++thread) {
      team.emplace_back(work, thread);
    }
  } catch (const std::exception&) {
    // The threads that did start take all the jobs.
  }
  work(0);
  for (std::thread& thread : team) thread.join();
}

}  // namespace

void* allocate(int64_t count, size_t size) {
  if (count == 0) return nullptr;
  if (count < 0 || size_t(count) > PTRDIFF_MAX / size) throw std::bad_alloc();
  return ::operator new(size_t(count) * size, std::align_val_t(kCacheLine));
}

void release(void* memory) { ::operator delete(memory, std::align_val_t(kCacheLine)); }

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (uintptr_t(memory) + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (uintptr_t(memory) + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void* take_scratch(size_t bytes) {
  Scratch& own = scratch;
  if (!own.memory) {
    own.memory = static_cast<char*>(allocate(kScratchBytes, 1));
    ASAN_POISON_MEMORY_REGION(own.memory, kScratchBytes);
  }
  // The spare line keeps equal buffers off the same cache sets, and lets a sanitizer see overruns.
  const size_t taken = (bytes + 2 * kCacheLine - 1) / kCacheLine * kCacheLine;
  if (taken > kScratchBytes - own.used) throw std::bad_alloc();
  char* memory = own.memory + own.used;
  own.used += taken;
  ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
  return memory;
}

ScratchScope::ScratchScope() : used_(scratch.used) {}
ScratchScope::~ScratchScope() { scratch.reset(used_); }

void report_score_fault() {
  throw std::out_of_range("score_mod indexes a tensor out of range, or divides an integer by 0");
}

void keep_denormals() { flush_denormals(false); }

bool flush_denormals([[maybe_unused]] bool flush) {
#if defined(__x86_64__) || defined(_M_X64)
  const unsigned before = _mm_getcsr();
  _mm_setcsr(flush ? before | _MM_FLUSH_ZERO_ON : before & ~_MM_FLUSH_ZERO_ON);
  return before & _MM_FLUSH_ZERO_ON;
#else
  return false;
#endif
}

void use_pool(ThreadPool given) { pool = given; }

int64_t jobs_run() { return job_count; }

void run_jobs(int threads, int64_t count, Job job, const void* closure) {
  job_count.fetch_add(count, std::memory_order_relaxed);
  struct alignas(2 * kCacheLine) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };
  const int useful = int(std::clamp<int64_t>(count, 1, threads));
  Run few_runs[8];
  std::vector<Run> many_runs(useful > int(std::size(few_runs)) ? useful : 0);
  Run* const runs = many_runs.empty() ? few_runs : many_runs.data();
  for (int i = 0; i < useful; ++i) {
    runs[i].next.store(count * i / useful, std::memory_order_relaxed);
    runs[i].end = count * (i + 1) / useful;
  }
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  const auto work = [&](int thread) {
    [[maybe_unused]] const FlushDenormals flush;
    try {
      for (int turn = 0; turn < useful; ++turn) {
        Run& run = runs[(thread + turn) % useful];
        while (run.next.load(std::memory_order_relaxed) < run.end && !failed) {
          const int64_t index = run.next.fetch_add(1, std::memory_order_relaxed);
          scratch.reset();
          if (index < run.end) job(closure, index, thread);
        }
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  if (useful == 1) {
    work(0);
  } else if (pool_has(useful)) {
    on_the_pool(useful, work);
  } else {
    on_new_threads(useful, work);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace fastattn::cpu
