// Normalises and rotates the heads of new tokens, on their way into a cache.
#pragma once

#include "cpu/layers/rows.h"
#include "cpu/quantize.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// One token's rotary positions: feature i becomes x[i] * cos[i] + x[its partner] * sin[i].
class Rotation {
 public:
  explicit Rotation(const HeadsCall& call)
      : call_(call),
        width_(call.rotated),
        half_(width_ / 2),
        cos_(scratch(whole_vectors(width_))),
        sin_(scratch(whole_vectors(width_))) {}

  void read(int b, int token) {
    read_table(call_.cos, b, token, cos_);
    read_table(call_.sin, b, token, sin_);
    const int step = call_.is_interleaved ? 2 : 1;
    for (int pair = 0; pair < half_; ++pair) sin_[pair * step] = -sin_[pair * step];
  }

  // Plain loops, which the compiler vectorises at any width.
  void apply(Real* __restrict x) const {
    if (call_.is_interleaved) return rotate_pairs<2>(x, x + 1, 1);
    rotate_pairs<1>(x, x + half_, half_);
  }

 private:
  template <int kStep>
  FASTATTN_INLINE void rotate_pairs(Real* __restrict first, Real* __restrict second,
                                    int gap) const {
    const Real* __restrict cos = cos_, * __restrict sin = sin_;
    for (int i = 0, end = half_ * kStep; i < end; i += kStep) {
      const Real a = first[i], b = second[i];
      first[i] = a * cos[i] + b * sin[i];
      second[i] = b * cos[i + gap] + a * sin[i + gap];
    }
  }

  // A table with an entry for each pair is spread to both of its features.
  void read_table(const View& table, int b, int token, Real* to) const {
    load_matrix(rows_of(table, b, 0, token, {0, 1}), to, 0);
    if (columns_of(table) == width_) return;
    for (int i = width_ - 1; i > 0; --i) to[i] = to[call_.is_interleaved ? i / 2 : i % half_];
  }

  const HeadsCall& call_;
  const int width_, half_;
  Real *const cos_, *const sin_;
};

// One token's heads, as lines.
inline Matrix heads_at(const View& view, int64_t block, int64_t row) {
  const int64_t size = size_of(view.dtype);
  return {static_cast<char*>(view.data) + view.offset(block, 0, row) * size,
          view.dtype,
          int(view.size[1]),
          columns_of(view),
          view.stride[1] * size,
          view.stride[3] * size};
}

// Rounds the heads of a token of sequence b into an int8 cache.
inline void store_codes(const HeadsCall::Move& move, int b, int64_t block, int64_t row,
                        Lines<Real> heads) {
  const int width = columns_of(move.to);
  for (int h = 0; h < move.to.size[1]; ++h) {
    Real* values = heads.from(h).data;
    for (int i = 0; move.offsets && i < width; ++i) values[i] -= *move.offsets.at<Real>(b, h, 0, i);
    *move.scales.at<Real>(block, h, row) =
        quantize(values, width, move.to.at<int8_t>(block, h, row));
  }
}

inline void move_heads(const HeadsCall& call) {
  const int length = int(call.moves[0].from.size[2]);
  const int tokens = int(call.moves[0].from.size[0]) * length;
  int64_t elements = 0;
  for (const HeadsCall::Move& move : call.moves) elements += move.from.size[1] * move.from.size[3];
  const int threads = threads_for(16.0 * tokens * double(elements), call.threads);
  parallel_for(threads, threads, [&](int64_t job, int) {
    keep_denormals();
    const Range own = share_of(tokens, job, threads, 1);
    Rotation rotation(call);
    for (const HeadsCall::Move& move : call.moves) {
      if (!move.norm.is_present && !move.rotates && !move.is_appended) continue;
      const int heads = int(move.from.size[1]), width = columns_of(move.from);
      // One norm over all the heads needs them end to end.
      const int pitch = move.norms_all_heads ? width : whole_vectors(width);
      const RowNorm norm(move.norm, move.norms_all_heads ? heads * width : width);
      const Room values(int64_t(heads) * pitch + kLanes);
      fill(values.data() + int64_t(heads) * pitch, kLanes, Real(0));
      for (int index = own.begin; index < own.end; ++index) {
        const int b = index / length, token = index % length;
        load_matrix(heads_at(move.from, b, token), values.data(), pitch);
        if (move.rotates) rotation.read(b, token);
        for (int h = 0; h < heads; ++h) {
          if (h == 0 || !move.norms_all_heads) norm.apply(values.data() + int64_t(h) * pitch);
          if (move.rotates) rotation.apply(values.data() + int64_t(h) * pitch);
        }
        int64_t block = b, row = token + (move.is_appended ? call.first_row : 0);
        if (move.is_appended && call.blocks) block = call.blocks[index], row = call.rows[index];
        if (move.scales) {
          store_codes(move, b, block, row, {values.data(), pitch});
        } else {
          store_matrix(heads_at(move.to, block, row), values.data(), pitch);
        }
      }
    }
  });
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
