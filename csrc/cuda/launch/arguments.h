// Each kernel's arguments and launcher. Python allocates every buffer. q, k, v, the output and
// their gradients have a last stride of 1, and rows that start and end on 16 bytes.
#pragma once

#include "common/problem.h"
#include "cuda/launch/block_mask.h"
#include "cuda/launch/shapes.h"

namespace fastattn::gpu {

// Fills the block mask, with as many kernels as the problem needs.
struct Scan {
  Problem problem;
  ScanBuffers buffers;
};

// The end of a scan: it hides the cells whose bias is so low that all their weights must be 0.
struct UnderflowProof {
  Problem problem;
  ScanBuffers buffers;
};

struct TileCount {
  Problem problem;
  BlockMask block_mask;
  int rows, columns;
  int* counts;  // for each batch, head and tile of rows: the tiles computed, and all that it has
};

struct Forward {
  Problem problem;
  BlockMask block_mask;
  View out;
  float* stats;  // may be null
};

struct Decode {
  Problem problem;
  View out;
  float* stats;
  int splits;
  float* partials;  // (rows of q, splits, value dim + 4); null for one split
};

struct RowTerms;

struct BackwardStart {
  Problem problem;
  View out, d_out;
  View d_lse;  // (B,H,L,1), or none
  const float* stats;
  RowTerms* terms;  // one for each row of q
  float* d_q_sums;  // as tiles/query_sums.cuh lays them out, or null
};

// The arguments of the query kernel. A gradient that nobody wants is an empty view.
struct QueryGradients {
  Problem problem;
  BlockMask block_mask;
  View d_out;
  const RowTerms* terms;
  View d_q;
  // Both start as zeros. In fp32 they are added to, and may broadcast; 16 bits are stored.
  View d_bias, d_relative_bias;
};

struct KeyGradients {
  Problem problem;
  BlockMask block_mask;
  View d_out;
  const RowTerms* terms;
  View d_k, d_v;
  float* d_q_sums;
};

struct BackwardEnd {
  Problem problem;
  float* d_q_sums;
  View d_q;
};

Device describe_device(int index);
void launch(const Queue& queue, const Scan& arguments);
void launch(const Queue& queue, const UnderflowProof& arguments);
void launch(const Queue& queue, const TileCount& arguments);
void launch(const Queue& queue, const Forward& arguments);
void launch(const Queue& queue, const Decode& arguments);
void launch(const Queue& queue, const BackwardStart& arguments);
void launch(const Queue& queue, const QueryGradients& arguments);
void launch(const Queue& queue, const KeyGradients& arguments);
void launch(const Queue& queue, const BackwardEnd& arguments);

}  // namespace fastattn::gpu
