// A call to the kernels. x86-64 and 64-bit Arm lay it out alike.
#pragma once

#include "cpu/api.h"

namespace fastattn::cpu {

struct Request {
  bool is_backward;
  Call call;
  Gradients gradients;
};

}  // namespace fastattn::cpu
