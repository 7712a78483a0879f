// Runs the jobs of a backward pass. schedule.h says how they share the work.
#pragma once

#include "cpu/backward/accumulator.h"
#include "cpu/backward/differentiate.h"

namespace fastattn::cpu::FASTATTN_UNIT {

class Backward {
 public:
  Backward(const Call& call, const Gradients& g)
      : call_(call),
        g_(g),
        p_(call.problem),
        batch_(call),
        visibility_(call, batch_, true),
        division_(batch_, g),
        d_q_(query_accumulator()),
        d_k_(key_accumulator(g.k)),
        d_v_(key_accumulator(g.v)),
        table_size_(g.relative_bias ? p_.heads * p_.relative_bias.size[3] : 0),
        table_count_(int64_t(division_.batch_groups) * division_.parts),
        tables_(table_count_ * table_size_) {}

  void run() const {
    d_q_.poison_gaps(batch_, p_.cu_seqlens_q);
    d_k_.poison_gaps(batch_, p_.cu_seqlens_k);
    d_v_.poison_gaps(batch_, p_.cu_seqlens_k);
    fill(tables_.data(), table_count_ * table_size_, 0.0);
    for (int round = 0; round < division_.rounds(); ++round) {
      parallel_for(batch_.threads, division_.jobs(),
                   [&](int64_t job, int thread) { run_job(job, round, thread); });
    }
    d_q_.combine(batch_.threads);
    d_k_.combine(batch_.threads);
    d_v_.combine(batch_.threads);
    for (int64_t i = 0; i < table_size_; ++i) {
      double sum = 0;
      for (int64_t table = 0; table < table_count_; ++table)
        sum += tables_[table * table_size_ + i];
      static_cast<Real*>(g_.relative_bias.data)[i] = Real(sum);
    }
  }

 private:
  // One part of one key head.
  struct Share {
    int b, kv_head, query_part, key_part;
  };

  // A block sums q's gradient in scratch, so this only keeps it from one round or part to the next.
  Accumulator query_accumulator() const {
    const int copies = division_.parts / division_.query_parts;
    const bool in_place = copies == 1 && (division_.rounds() == 1 || g_.q.dtype == kRealDType);
    return {g_.q, in_place ? Accumulator::kInPlace : Accumulator::kWhole, copies, 0};
  }

  Accumulator key_accumulator(const View& gradient) const {
    const int copies = division_.parts / division_.key_parts;
    if (copies == 1 && gradient.dtype == kRealDType && gradient.size[3] % kLanes == 0) {
      return {gradient, Accumulator::kInPlace, 1, 0};
    }
    if (division_.parts > 1) return {gradient, Accumulator::kWhole, copies, 0};
    const int threads = int(lesser<int64_t>(batch_.threads, division_.jobs()));
    return {gradient, Accumulator::kPerThread, threads, division_.longest_keys};
  }

  void run_job(int64_t job, int round, int thread) const {
    const Division& d = division_;
    const int part = int(job % d.parts), head_group = int(job / d.parts % d.head_groups);
    const int batch_group = int(job / d.parts / d.head_groups);
    double* table = tables_.data() + (int64_t(batch_group) * d.parts + part) * table_size_;
    const View d_q = d_q_.view(part, thread);
    TiledGradients tiled(call_, g_, batch_, visibility_, d.tiles_in_block);

    for (int b = batch_group; b < p_.batch; b += d.batch_groups) {
      for (int h = head_group; h < p_.kv_heads; h += d.head_groups) {
        const Share share{b, h, part % d.query_parts, (part + round) % d.key_parts};
        const int start = batch_[b].k_start;
        const KeySums sums{d_k_.head(part, thread, b, h, start),
                           d_v_.head(part, thread, b, h, start), table};
        if (round == 0) {
          clear(sums.k, p_.head_dim, share);
          clear(sums.v, p_.value_dim, share);
        }
        for (QueryBlock block = block_from(share, 0); block.tiles > 0;) {
          const QueryBlock next = block_from(share, block.first_tile + d.tiles_in_block);
          tiled.run(block, next.tiles > 0 ? next : block_from(likely_after(share), 0), sums, d_q,
                    round > 0);
          block = next;
        }
        if (d_k_.kind == Accumulator::kPerThread) write_out(sums.k, g_.k, share);
        if (d_v_.kind == Accumulator::kPerThread) write_out(sums.v, g_.v, share);
      }
    }
  }

  // The share's first block from tile `first` on. It has no tiles if there is none.
  QueryBlock block_from(const Share& share, int64_t first) const {
    const int size = division_.tiles_in_block;
    while (division_.part_of_block(first / size) != share.query_part) first += size;
    const int tiles = int(clamp<int64_t>(batch_.query_tiles(share.b) - first, 0, size));
    return {share.b, share.kv_head, first, tiles, share.key_part, division_.key_parts};
  }

  // What this thread will probably do next.
  Share likely_after(Share share) const {
    if (division_.head_groups > 1 && share.b + division_.batch_groups < p_.batch) {
      share.b += division_.batch_groups;
    } else if (++share.kv_head == p_.kv_heads) {
      share.kv_head = 0;
      share.b = (share.b + 1) % p_.batch;
    }
    return share;
  }

  void clear(Lines<Real> sums, int width, const Share& share) const {
    if (!sums.data) return;
    const Sequence& s = batch_[share.b];
    const Vec start = splat(s.valid ? 0 : kNaN);
    const int step = division_.key_parts * kKeyTile;
    for (int first = share.key_part * kKeyTile; first < s.k_extent; first += step) {
      const int end = lesser(first + kKeyTile, s.k_extent);
      for (int key = first; key < end; ++key) {
        for (int d = 0; d < width; d += kLanes) store(sums.data + key * sums.pitch + d, start);
      }
    }
  }

  void write_out(Lines<Real> sums, const View& gradient, const Share& share) const {
    const Sequence& s = batch_[share.b];
    store_matrix(rows_of(gradient, share.b, share.kv_head, s.k_start, {0, s.k_extent}), sums.data,
                 sums.pitch);
  }

  const Call& call_;
  const Gradients& g_;
  const Problem& p_;
  const Batch batch_;
  const Visibility visibility_;
  const Division division_;
  const Accumulator d_q_, d_k_, d_v_;
  const int64_t table_size_, table_count_;
  const Buffer<double> tables_;  // the relative bias's gradient, from each batch group and part
};

inline void backward(const Call& call, const Gradients& gradients) {
  Backward(call, gradients).run();
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
