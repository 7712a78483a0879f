// Adds a tile of the logits' gradients to those of the biases.
#pragma once

#include "cpu/tiles/scores.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// Adds a tile to the bias's gradient, summed along any broadcast axis. `room` holds a tile.
inline void add_bias_gradient(const View& gradient, const ScoreTile& tile, const Sequence& s,
                              Real* room) {
  const int keys = tile.lines(), queries = tile.lanes();
  const int64_t b = tile.b % gradient.size[0];
  Matrix target = part_of(gradient, b, tile.h, tile.queries, tile.keys);
  if (gradient.size[3] == 1) {
    target = rows_of(gradient, b, tile.h, s.q_start, tile.queries).transposed();
    sum_lines(tile.scores, kQueryPitch, keys, queries, room);
  } else {
    load_matrix(buffer_matrix(tile.scores, kQueryPitch, keys, queries).transposed(), room,
                kKeyPitch);
    if (gradient.size[2] == 1) {
      target.lines = 1;
      sum_lines(room, kKeyPitch, queries, keys, room);
    }
  }
  add_to_matrix(target, room, kKeyPitch);
}

// Adds a tile's diagonals to the 2 * radius + 1 sums of `table`. The lanes past the tile's queries
// hold zeros.
inline void add_relative_gradient(double* table, int radius, const ScoreTile& tile,
                                  const Sequence& s) {
  Diagonals diagonals(tile, s);
  diagonals.sum(tile, tile.scores);
  diagonals.for_each(
      [=](Real sum, int distance) { table[clamp(distance, -radius, radius) + radius] += sum; });
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
