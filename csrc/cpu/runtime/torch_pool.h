// Finds torch's thread pool when the module loads. So the extension links neither torch nor an
// OpenMP runtime, whose threads would compete with torch's.
#pragma once

#include "common/python.h"
#include "cpu/runtime/runtime.h"

namespace fastattn::cpu {

inline ThreadPool find_torch_pool() {
  const py::module_ ctypes = py::module_::import("ctypes");
  [[maybe_unused]] const py::module_ torch = py::module_::import("torch._C");
#ifdef _WIN32
  const py::object library = ctypes.attr("CDLL")("torch_cpu.dll");
#else
  // A look-up here also searches the libraries that this one needs, wherever they are installed.
  const py::object library = ctypes.attr("CDLL")(torch.attr("__file__"));
#endif
  const auto address = [&](const char* name) {
    const py::object pointer = ctypes.attr("cast")(library.attr(name), ctypes.attr("c_void_p"));
    return pointer.attr("value").cast<uintptr_t>();
  };
  return {reinterpret_cast<decltype(ThreadPool::size)>(address("torch_get_num_threads")),
          reinterpret_cast<decltype(ThreadPool::for_ranges)>(address("torch_parallel_for"))};
}

}  // namespace fastattn::cpu
