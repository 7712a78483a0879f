// A call to the kernels. x86-64 and 64-bit Arm lay it out alike.
#pragma once

#include "cpu/api.h"
#include "cpu/layers/api.h"

namespace fastattn::cpu {

struct Request {
  enum { kForward, kBackward, kLinear, kMoveHeads } kernel;
  AttentionCall call;
  Gradients gradients;
  LinearCall linear;
  HeadsCall heads;
};

}  // namespace fastattn::cpu
