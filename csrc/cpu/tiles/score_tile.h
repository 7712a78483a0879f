// A tile of scores, and sums over it.
#pragma once

#include "cpu/tiles/batch.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// The scores of one head. Queries run along the lanes, unless there are few of them.
struct ScoreTile {
  int b, h;
  Range queries, keys;
  bool keys_on_lanes;
  Real* scores;

  int lines() const { return length(keys_on_lanes ? queries : keys); }
  int lanes() const { return length(keys_on_lanes ? keys : queries); }
  int pitch() const { return keys_on_lanes ? kKeyPitch : kQueryPitch; }

  // Replaces each vector x with f(x, line, lane).
  template <class F>
  FASTATTN_INLINE void update(F f) const {
    const int line_count = lines(), lane_count = lanes(), step = pitch();
    Real* values = scores;
    for (int line = 0; line < line_count; ++line, values += step) {
      for (int lane = 0; lane < lane_count; lane += kLanes) {
        store(values + lane, f(load(values + lane), line, lane));
      }
    }
  }
};

// One number for each diagonal of a tile: all its scores have the same distance j - p.
// Read with a pitch of -1 from `origin`, they look like a tile.
class Diagonals {
 public:
  Diagonals(const ScoreTile& tile, const Sequence& s)
      : first_(1 - tile.lines()),
        end_(whole_vectors(tile.lanes())),
        corner_(tile.keys.begin - tile.queries.begin - s.offset),
        step_(tile.keys_on_lanes ? 1 : -1) {}

  Real* origin() { return values_ + kKeyTile; }

  // Each becomes the sum of its diagonal of `values`, whose lanes past the tile's hold zeros.
  void sum(const ScoreTile& tile, const Real* values) {
    set([](int) { return Real(0); });
    // Lines a vector apart touch the same addresses, so each load meets a whole earlier store.
    for (int phase = 0; phase < kLanes; ++phase) {
      for (int line = phase; line < tile.lines(); line += kLanes) {
        Real* sums = origin() - line;
        for (int lane = 0; lane < tile.lanes(); lane += kLanes) {
          store(sums + lane, load(sums + lane) + load(values + line * tile.pitch() + lane));
        }
      }
    }
  }

  // Calls f(value, distance).
  template <class F>
  FASTATTN_INLINE void for_each(F f) {
    Real* values = origin();
    for (int t = first_; t < end_; ++t) f(values[t], corner_ + step_ * t);
  }

  template <class F>
  FASTATTN_INLINE const Real* set(F of_distance) {
    for_each([&](Real& value, int distance) { value = of_distance(distance); });
    return origin();
  }

 private:
  int first_, end_, corner_, step_;
  Real values_[2 * kKeyTile];
};

inline void sum_lines(const Real* values, int pitch, int lines, int lanes, Real* sums) {
  for (int lane = 0; lane < lanes; lane += kLanes) {
    Vec sum = zero();
    for (int line = 0; line < lines; ++line) sum = sum + load(values + line * pitch + lane);
    store(sums + lane, sum);
  }
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
