// Serves calls to the NEON kernels over standard input and output, for a run under qemu-user.
//
// A request is 64-bit numbers: 0 for forward or 1 for backward, the count and size of the buffers
// that follow, and the fields of the call. tests/cpu/neon.py writes them. The buffers are sent
// back.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cpu/api.h"

namespace fastattn::cpu {
namespace {

void read_bytes(void* to, size_t size) {
  if (fread(to, 1, size, stdin) != size) exit(0);
}

template <class T = int64_t>
T read() {
  T value;
  read_bytes(&value, sizeof value);
  return value;
}

std::vector<std::vector<char>> buffers;

// A buffer's number, or -1, and an offset into it.
template <class T>
T* read_pointer() {
  const int64_t buffer = read(), offset = read();
  return buffer < 0 ? nullptr : reinterpret_cast<T*>(buffers[buffer].data() + offset);
}

View read_view() {
  View view;
  view.data = read_pointer<void>();
  if (!view) return view;
  view.dtype = DType(read());
  for (int axis = 0; axis < 4; ++axis) {
    view.size[axis] = read();
    view.stride[axis] = read() * (view.size[axis] != 1);
  }
  return view;
}

// In the order of fastattn/backends/native.py.
Problem read_problem() {
  Problem p;
  for (View* view :
       {&p.q, &p.k, &p.v, &p.bias, &p.mask, &p.relative_bias, &p.sinks, &p.alibi_slopes}) {
    *view = read_view();
  }
  for (const int64_t** indices : {&p.seed, &p.q_lengths, &p.kv_lengths, &p.q_offsets,
                                  &p.cu_seqlens_q, &p.cu_seqlens_k, &p.page_table}) {
    *indices = read_pointer<const int64_t>();
  }
  for (int* value : {&p.batch, &p.max_q, &p.max_k, &p.q_offset, &p.left, &p.right}) {
    *value = int(read());
  }
  p.align_ends = read();
  for (double* value : {&p.scale, &p.softcap, &p.keep_scale}) *value = read<double>();
  for (uint32_t* value : {&p.dropout_threshold, &p.dropout_q_origin, &p.dropout_k_origin}) {
    *value = uint32_t(read());
  }
  p.heads = int(p.q.size[1]);
  p.kv_heads = int(p.k.size[1]);
  p.head_dim = int(p.q.size[3]);
  p.value_dim = int(p.v.size[3]);
  return p;
}

void serve_one() {
  const bool is_backward = read();
  buffers.resize(read());
  for (std::vector<char>& buffer : buffers) {
    buffer.resize(read());
    read_bytes(buffer.data(), buffer.size());
  }
  const Call call{read_problem(),           read_view(),  read_view(),
                  read_pointer<TileScan>(), bool(read()), int(read())};
  if (is_backward) {
    Gradients g;
    for (View* view : {&g.d_out, &g.d_lse, &g.q, &g.k, &g.v, &g.bias, &g.relative_bias, &g.delta}) {
      *view = read_view();
    }
    neon::kKernels.backward(call, g);
  } else {
    neon::kKernels.forward(call);
  }
  for (const std::vector<char>& buffer : buffers) fwrite(buffer.data(), 1, buffer.size(), stdout);
  fflush(stdout);
}

}  // namespace
}  // namespace fastattn::cpu

int main() {
  for (;;) fastattn::cpu::serve_one();
}
