// Each kernel's arguments and launcher. Python allocates every buffer. q, k, v, the output and
// their gradients have a last stride of 1, and rows that start and end on 16 bytes.
#pragma once

#include "common/problem.h"
#include "cuda/launch/shapes.h"

namespace fastattn::gpu {

// Summaries of the mask and the bias, a byte for each cell. They broadcast as their tables do.
struct Cells {
  View mask, bias;
};

struct Scan {
  View table, cells;
};

struct TileCount {
  Problem problem;
  Cells cells;
  int rows, columns;
  int* counts;  // for each batch, head and tile of rows: the tiles computed, and all that it has
};

struct Forward {
  Problem problem;
  Cells cells;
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

struct Preparation {
  Problem problem;
  View out, d_out;
  View d_lse;  // (B,H,L,1), or none
  const float* stats;
  RowTerms* terms;  // one for each row of q
};

// A gradient that nobody wants is an empty view.
struct QueryGradients {
  Problem problem;
  Cells cells;
  View d_out;
  const RowTerms* terms;
  View d_q;
  // Both start as zeros. In fp32 they are added to, and may broadcast; 16 bits are stored.
  View d_bias, d_relative_bias;
  bool deterministic;
};

struct KeyGradients {
  Problem problem;
  Cells cells;
  View d_out;
  const RowTerms* terms;
  View d_k, d_v;
};

Device describe_device(int index);
void launch(const Queue& queue, const Scan& arguments);
void launch(const Queue& queue, const TileCount& arguments);
void launch(const Queue& queue, const Forward& arguments);
void launch(const Queue& queue, const Decode& arguments);
void launch(const Queue& queue, const Preparation& arguments);
void launch(const Queue& queue, const QueryGradients& arguments);
void launch(const Queue& queue, const KeyGradients& arguments);

}  // namespace fastattn::gpu
