// The Hopper kernels: fp16 and bf16, head dims to 128, visibility by position and length alone.
// fastattn/backends/hopper.py says which calls they cover. A launch that fails throws.
#pragma once

#include "common/problem.h"
#include "cuda/types.h"

namespace fastattn::gpu::hopper {

// Stats are views of shape (2, B, H, L). `counter` is room for one int.
struct Forward {
  Problem problem;
  View out, stats;
  int* counter;
};

struct Backward {
  Problem problem;
  View out, stats, d_out;
  View d_lse, delta;  // (1, B, H, L), each optional; delta is written
  View d_q, d_k, d_v;
  void* workspace;
};

struct TileShape {
  int queries, keys;
};

TileShape forward_tile(const Problem& problem);
int64_t workspace_bytes(const Problem& problem);

void launch(const Queue& queue, const Forward& call);
void launch(const Queue& queue, const Backward& call);

}  // namespace fastattn::gpu::hopper
