// Picks the arithmetic for a sequence's tiles.
#pragma once

#include "cpu/tiles/few_queries.h"
#include "cpu/tiles/floats.h"

#ifdef FASTATTN_INTEGERS
#include "cpu/tiles/integers.h"
#endif

namespace fastattn::cpu::FASTATTN_UNIT {

// The word in which sequence b is multiplied. Rounding a row costs about what integers save on 30
// scores, so short sequences stay in floats.
inline Word word_for(const Batch& batch, int b) {
  const Problem& p = batch.p;
  const Sequence& s = batch[b];
  if (batch.word == Word::kFloat || has_few_queries(s)) return Word::kFloat;
  const double queries = double(s.q_length) * p.group_size();
  const double keys =
      lesser<double>(length(s.keys_seen_by_any(0, s.q_length)), 1.0 + s.left + s.right);
  const bool gains = queries * keys >= 64 * (queries + keys) && p.head_dim + p.value_dim >= 64;
  return gains || batch.rounds_at_any_size ? batch.word : Word::kFloat;
}

inline bool has_integer_sequences(const Batch& batch) {
  for (int b = 0; b < batch.p.batch; ++b) {
    if (word_for(batch, b) != Word::kFloat) return true;
  }
  return false;
}

inline bool rounds(const AttentionCall& call) { return has_integer_sequences(Batch(call)); }

// Calls f with `Floats` or `Integers`, of at most `kMostPerWord` numbers a word.
template <int kMostPerWord, class F>
FASTATTN_INLINE void with_arithmetic(const Batch& batch, [[maybe_unused]] int b, F f) {
#ifdef FASTATTN_INTEGERS
  const int per_word = numbers_in(word_for(batch, b));
  if constexpr (is_built(Word::kInt16) || is_built(Word::kInt16WithoutVnni)) {
    if (per_word == 2) return f(Integers<2>{batch});
  }
  if constexpr (is_built(Word::kInt8) && kMostPerWord == 4) {
    if (per_word == 4) return f(Integers<4>{batch});
  }
#endif
  f(Floats{batch});
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
