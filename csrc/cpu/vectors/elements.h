// The element types that have no C++ arithmetic type. Only `load` and `store` look inside them.
#pragma once

#include <cstdint>

#include "common/portability.h"

namespace fastattn::cpu {

enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

}  // namespace fastattn::cpu
