// Brings the next tiles in from memory while the products keep the processor busy. Short sequences
// would otherwise wait for memory about as long as they compute.
#pragma once

#include "cpu/matrices/copies.h"

namespace fastattn::cpu::FASTATTN_UNIT {

class Lookahead {
 public:
  bool is_pending() const { return next_ < count_; }

  void clear() { next_ = count_ = 0; }

  // Queues rows. It is only a hint: what does not fit, or has no dense lines, is left out.
  void add(const Matrix& rows) {
    if (count_ < kCapacity && rows.lines > 0 && rows.has_dense_lines()) queue_[count_++] = rows;
  }

  // Asks for about as many bytes as can arrive during this many multiply-adds, but for no more
  // lines than a core can wait for at once.
  void fetch_during(int multiply_adds) { fetch(lesser(multiply_adds / 4, 24 * kCacheLine)); }

  // Asks for whole lines, until they come to this many bytes.
  FASTATTN_NOINLINE void fetch(int bytes) {
    while (bytes > 0 && is_pending()) {
      Matrix& rows = queue_[next_];
      const int width = rows.lanes * size_of(rows.dtype);
      const bool is_ragged = (uintptr_t(rows.data) | uintptr_t(rows.line_step)) % kCacheLine != 0;
      int line = 0;
      for (; line < rows.lines && bytes > 0; ++line, bytes -= greater(width, kCacheLine)) {
        for (int byte = 0; byte < width; byte += kCacheLine) prefetch(rows.at(line) + byte);
        if (is_ragged) prefetch(rows.at(line) + width - 1);
      }
      if (line == rows.lines) {
        ++next_;
      } else {
        rows.data = rows.at(line);
        rows.lines -= line;
      }
    }
  }

 private:
  static constexpr int kCapacity = 24;
  Matrix queue_[kCapacity];
  int next_ = 0, count_ = 0;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
