// Cuts a backward pass into jobs such that every sum has one owner and a fixed order.
//
// A unit is a key head of a sequence, or all those that add to the same bias gradient. With too few
// units for the threads, each is dealt into P parts of its queries and P parts of its keys. In
// round r, query part t meets key part (t + r) % P. No two jobs of a round then share a row or a
// column, and nothing is computed twice.
#pragma once

#include "cpu/differentiate.h"

namespace fastattn::cpu::FASTATTN_UNIT {

struct Division {
  int batch_groups;  // sequence b belongs to group b % batch_groups
  int head_groups;   // one, or one for each key head
  int parts;
  int tiles_in_block;
  int longest_keys = 0;

  Division(const Batch& batch, const Gradients& g) {
    const Problem& p = batch.p;
    batch_groups = g.bias            ? int(g.bias.size[0])
                   : g.relative_bias ? lesser(p.batch, 4 * batch.threads)
                                     : p.batch;
    head_groups = g.bias && g.bias.size[1] == 1 ? 1 : p.kv_heads;
    double heaviest = 1;
    int64_t most_tiles = 1;
    for (int group = 0; group < batch_groups; ++group) {
      double work = 0;
      for (int b = group; b < p.batch; b += batch_groups) {
        work += batch.work_of(batch[b]);
        most_tiles = greater(most_tiles, batch.query_tiles(b));
        longest_keys = greater(longest_keys, batch[b].k_extent);
      }
      heaviest = greater(heaviest, work);
    }
    const int64_t most_parts = lesser<int64_t>(most_tiles, ceil_div(longest_keys, kKeyTile));
    parts = batch.parts_to_balance(batch.work / heaviest * head_groups, int(most_parts));
    // As many tiles as stay in the second-level cache, if that leaves each part several blocks.
    tiles_in_block = clamp(512 / (p.head_dim + p.value_dim), 2, kMostTilesInBackwardBlock);
    if (parts > 1)
      tiles_in_block = int(clamp<int64_t>(most_tiles / (4 * parts), 1, tiles_in_block));
  }

  int64_t jobs() const { return int64_t(batch_groups) * head_groups * parts; }

  // Back and forth, so that the parts are level under a causal mask too.
  int part_of_block(int64_t block) const {
    const int turn = int(block % (2 * parts));
    return turn < parts ? turn : 2 * parts - 1 - turn;
  }
};

// Room to sum a gradient in `Real` and whole vectors. That is the gradient itself where it can be.
class Accumulator {
 public:
  // Unless it is `shared`, it holds one head of `rows` rows for each thread.
  Accumulator(const View& gradient, bool in_place, bool shared, int threads, int rows)
      : view_(gradient),
        in_place_(in_place || !gradient),
        shared_(shared || in_place_),
        memory_(in_place_ ? 0 : lay_out(threads, rows)) {
    if (!in_place_) view_.data = memory_.data();
  }

  const View& view() const { return view_; }
  bool in_place() const { return in_place_; }

  Lines<Real> head(int b, int h, int first_row, int thread) const {
    if (!view_) return {nullptr, 0};
    return {shared_ ? view_.at<Real>(b, h, first_row) : view_.at<Real>(0, thread, 0),
            view_.stride[2]};
  }

 private:
  int64_t lay_out(int threads, int rows) {
    if (!shared_) view_.size[0] = 1, view_.size[1] = threads, view_.size[2] = rows;
    view_.dtype = kRealDType;
    view_.stride[3] = 1;
    int64_t size = whole_vectors(int(view_.size[3]));
    for (int axis = 2; axis >= 0; --axis) {
      view_.stride[axis] = view_.size[axis] > 1 ? size : 0;
      size *= greater<int64_t>(view_.size[axis], 1);
    }
    return size;
  }

  View view_;
  bool in_place_, shared_;
  Buffer<Real> memory_;
};

class Backward {
 public:
  Backward(const Call& call, const Gradients& g)
      : call_(call),
        g_(g),
        p_(call.problem),
        batch_(call),
        visibility_(call, batch_, true),
        division_(batch_, g),
        d_q_(g.q, division_.parts == 1 || g.q.dtype == kRealDType, true, 0, 0),
        d_k_(key_accumulator(g.k)),
        d_v_(key_accumulator(g.v)),
        table_size_(g.relative_bias ? p_.heads * p_.relative_bias.size[3] : 0),
        tables_(table_count() * table_size_) {}

  void run() {
    batch_.poison_gaps(g_.q, p_.cu_seqlens_q);
    batch_.poison_gaps(g_.k, p_.cu_seqlens_k);
    batch_.poison_gaps(g_.v, p_.cu_seqlens_k);
    fill(tables_.data(), table_count() * table_size_, 0.0);
    const int64_t jobs = division_.jobs();
    for (int round = 0; round < division_.parts; ++round) {
      parallel_for(batch_.threads, jobs, batch_.grain(jobs),
                   [&](int64_t job, int thread) { run_job(job, round, thread); });
    }
    for (int64_t i = 0; i < table_size_; ++i) {
      double sum = 0;
      for (int64_t table = 0; table < table_count(); ++table)
        sum += tables_[table * table_size_ + i];
      static_cast<Real*>(g_.relative_bias.data)[i] = Real(sum);
    }
  }

 private:
  int64_t table_count() const { return int64_t(division_.batch_groups) * division_.parts; }

  Accumulator key_accumulator(const View& gradient) const {
    const bool in_place = gradient.dtype == kRealDType && gradient.size[3] % kLanes == 0;
    const int threads = batch_.threads;
    return {gradient, in_place, division_.parts > 1, threads, division_.longest_keys};
  }

  void run_job(int64_t job, int round, int thread) const {
    const Division& d = division_;
    const int part = int(job % d.parts), head_group = int(job / d.parts % d.head_groups);
    const int batch_group = int(job / d.parts / d.head_groups);
    const int key_part = (part + round) % d.parts;
    const bool is_last = round == d.parts - 1;
    double* relative =
        table_size_ ? &tables_[(int64_t(batch_group) * d.parts + part) * table_size_] : nullptr;
    TiledGradients tiled(call_, g_, batch_, visibility_, d.tiles_in_block);

    for (int b = batch_group; b < p_.batch; b += d.batch_groups) {
      const Sequence& s = batch_[b];
      for (int h = head_group; h < p_.kv_heads; h += d.head_groups) {
        const KeySums sums{d_k_.head(b, h, s.k_start, thread), d_v_.head(b, h, s.k_start, thread),
                           relative};
        if (round == 0) {
          clear(sums.k, p_.head_dim, s, key_part);
          clear(sums.v, p_.value_dim, s, key_part);
        }
        const int64_t tiles = batch_.query_tiles(b);
        for (int64_t first = 0; first < tiles; first += d.tiles_in_block) {
          if (d.part_of_block(first / d.tiles_in_block) != part) continue;
          tiled.run(b, h, first, int(lesser<int64_t>(d.tiles_in_block, tiles - first)), key_part,
                    d.parts, sums, round > 0 ? &d_q_.view() : nullptr,
                    is_last ? g_.q : d_q_.view());
        }
        if (is_last && !d_k_.in_place()) write_out(sums.k, g_.k, b, h, key_part);
        if (is_last && !d_v_.in_place()) write_out(sums.v, g_.v, b, h, key_part);
      }
    }
  }

  template <class F>
  void for_each_key_tile(const Sequence& s, int part, F f) const {
    for (int key = part * kKeyTile; key < s.k_extent; key += division_.parts * kKeyTile) {
      f(Range{key, lesser(key + kKeyTile, s.k_extent)});
    }
  }

  void clear(Lines<Real> sums, int width, const Sequence& s, int part) const {
    if (!sums.data) return;
    const Vec start = splat(s.valid ? 0 : kNaN);
    for_each_key_tile(s, part, [&](Range keys) {
      for (int key = keys.begin; key < keys.end; ++key) {
        for (int d = 0; d < width; d += kLanes) store(sums.data + key * sums.pitch + d, start);
      }
    });
  }

  void write_out(Lines<Real> sums, const View& gradient, int b, int h, int part) const {
    for_each_key_tile(batch_[b], part, [&](Range keys) {
      store_matrix(rows_of(gradient, b, h, batch_[b].k_start, keys),
                   sums.data + keys.begin * sums.pitch, sums.pitch);
    });
  }

  const Call& call_;
  const Gradients& g_;
  const Problem& p_;
  const Batch batch_;
  const Visibility visibility_;
  const Division division_;
  const Accumulator d_q_, d_k_, d_v_;
  const int64_t table_size_;
  const Buffer<double> tables_;  // the relative bias's gradient, from each batch group and part
};

inline void backward(const Call& call, const Gradients& gradients) {
  Backward(call, gradients).run();
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
