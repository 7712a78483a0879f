// The element types that have no C++ arithmetic type. Only `load` and `store` look inside them.
#pragma once

#include <cstdint>
#include <cstring>

#include "common/portability.h"

namespace fastattn::cpu {

enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

template <class To, class From>
FASTATTN_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace fastattn::cpu
