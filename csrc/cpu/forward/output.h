// The end of a forward pass: merges the parts of split keys, adds the sink, and normalises.
#pragma once

#include "cpu/tiles/batch.h"
#include "cpu/vectors/elementary.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// The online softmax of a tile's rows over the keys so far.
struct SoftmaxState {
  Real* max;
  Real* sum;     // of e^(score - max)
  Real* values;  // weighted likewise; meaningless on a row whose sum is 0
};

class Output {
 public:
  const int pitch;  // of `SoftmaxState::values`

  // `parts_of(b)` is the number of parts into which sequence b's keys are split.
  template <class F>
  Output(const AttentionCall& call, const Batch& batch, bool splits_keys, F parts_of)
      : pitch(pitch_for(batch.p.value_dim)),
        call_(call),
        batch_(batch),
        p_(batch.p),
        first_partial_row_(splits_keys ? p_.batch : 0),
        partial_rows_(splits_keys ? lay_out_parts(parts_of) : 0),
        partial_(partial_rows_ * (pitch + 2)) {
    batch.poison_gaps(call.out, p_.cu_seqlens_q);
    if (call.stats && batch.has_gaps(p_.cu_seqlens_q, p_.q.size[2])) {
      fill(call.stats.at<Real>(0, 0, 0), 2 * p_.q.size[0] * p_.heads * p_.q.size[2], kNaN);
    }
  }

  const View& view() const { return call_.out; }

  // Finishes a tile, or saves one part of it for `merge`. It may change `rows`.
  void write(const QueryTile& tile, const QueryBlock& block, const SoftmaxState& rows) const {
    if (block.parts == 1) return finish(tile, rows);
    const SoftmaxState saved = partial(tile, block.part);
    const size_t bytes = length(tile.rows) * sizeof(Real);
    memcpy(saved.max, rows.max, bytes);
    memcpy(saved.sum, rows.sum, bytes);
    memcpy(saved.values, rows.values, bytes * pitch);
  }

  // Merges and finishes a tile, once all its parts are written.
  void merge(const QueryTile& tile, int parts) const {
    const SoftmaxState total = partial(tile, 0);
    for (int part = 1; part < parts; ++part) {
      const SoftmaxState other = partial(tile, part);
      for (int i = 0; i < length(tile.rows); ++i) {
        if (other.sum[i] == 0) continue;
        Real* values = total.values + i * pitch;
        if (total.sum[i] == 0) fill(values, pitch, Real(0));
        const Real top = greater(total.max[i], other.max[i]);
        const Real mine = weight_of(total.max[i], top), theirs = weight_of(other.max[i], top);
        total.max[i] = top;
        total.sum[i] = total.sum[i] * mine + other.sum[i] * theirs;
        for (int d = 0; d < p_.value_dim; d += kLanes) {
          const Vec added = load(other.values + i * pitch + d) * splat(theirs);
          store(values + d, fma(load(values + d), splat(mine), added));
        }
      }
    }
    finish(tile, total);
  }

 private:
  template <class F>
  int64_t lay_out_parts(F parts_of) {
    int64_t rows = 0;
    for (int b = 0; b < p_.batch; ++b) {
      first_partial_row_[b] = rows;
      if (parts_of(b) > 1) rows += int64_t(parts_of(b)) * p_.heads * batch_[b].q_extent;
    }
    return rows;
  }

  SoftmaxState partial(const QueryTile& tile, int part) const {
    const int64_t head = int64_t(part) * p_.heads + tile.h;
    const int64_t row =
        first_partial_row_[tile.b] + head * batch_[tile.b].q_extent + tile.rows.begin;
    Real* stats = partial_.data() + partial_rows_ * pitch;
    return {stats + row, stats + partial_rows_ + row, partial_.data() + row * pitch};
  }

  void finish(const QueryTile& tile, const SoftmaxState& rows) const {
    const Sequence& s = batch_[tile.b];
    const int valid = length(tile.rows), owned = length(tile.owned);
    Real top[kQueryTile], sum[kQueryTile], factor[kQueryTile];
    for (int i = 0; i < whole_vectors(owned); ++i) {
      top[i] = i < valid ? rows.max[i] : -kInfinity;
      sum[i] = i < valid ? rows.sum[i] : s.valid ? 0 : kNaN;
      if (i < valid && sum[i] == 0) fill(rows.values + i * pitch, pitch, Real(0));
    }
    for (int i = 0; i < owned; i += kLanes) {
      Vec total = load(sum + i), kept = splat(Real(p_.keep_scale));
      if (p_.sinks) {
        const Vec sink = splat(*p_.sinks.at<Real>(0, tile.h, 0)), old_top = load(top + i);
        const Vec new_top = max(sink, old_top), rescale = exp(old_top - finite_max(new_top));
        total = fma(total, rescale, exp(sink - finite_max(new_top)));
        kept = kept * rescale;
        store(top + i, new_top);
      }
      // Only an empty row has a sum below 1.
      total = max(splat(1), total);
      store(sum + i, total);
      store(factor + i, kept / total);
    }
    store_matrix(batch_.queries(call_.out, tile), rows.values, pitch, factor);
    if (valid < owned) fill_matrix(batch_.padding(call_.out, tile), s.valid ? 0 : kNaN);
    if (!call_.stats) return;
    const int first = s.q_start + tile.owned.begin;
    memcpy(call_.stats.at<Real>(0, tile.b, tile.h, first), top, owned * sizeof(Real));
    Real* log_sum = call_.stats.at<Real>(1, tile.b, tile.h, first);
    for (int i = 0; i < owned; ++i) log_sum[i] = logarithm(sum[i]);
  }

  const AttentionCall& call_;
  const Batch& batch_;
  const Problem& p_;
  Buffer<int64_t> first_partial_row_;  // of each sequence
  int64_t partial_rows_;
  Buffer<Real> partial_;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
