// Runs the jobs of a backward pass. schedule.h says how they share the work.
#pragma once

#include <new>

#include "cpu/backward/accumulator.h"
#include "cpu/backward/differentiate.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// The backward pass over the sequences of one schedule.
class BackwardPass {
 public:
  BackwardPass(const AttentionCall& call, const Gradients& g, const Batch& batch,
               const Visibility& visibility, const Schedule& schedule)
      : call_(call),
        g_(g),
        p_(call.problem),
        batch_(batch),
        visibility_(visibility),
        schedule_(schedule),
        d_q_(query_accumulator()),
        d_k_(key_accumulator(g.k)),
        d_v_(key_accumulator(g.v)),
        table_size_(g.relative_bias ? p_.heads * p_.relative_bias.size[3] : 0),
        table_count_(int64_t(schedule_.batch_groups) * schedule_.parts),
        tables_(table_count_ * table_size_) {}

  // Runs all rounds, and adds the gradient of the relative bias to `table_sums`.
  void run(double* table_sums) const {
    fill(tables_.data(), table_count_ * table_size_, 0.0);
    // Any job may add to any of a score function's tensors, so those that share a copy of their
    // gradient take turns in a fixed order.
    const View& copies = g_.score_floats;
    const int64_t jobs = schedule_.jobs(), teams = copies ? lesser(copies.size[2], jobs) : jobs;
    for (int round = 0; round < schedule_.rounds(); ++round) {
      parallel_for(batch_.threads, teams, [&](int64_t team, int thread) {
        for (int64_t job = team; job < jobs; job += teams) {
          const ScratchScope scope;
          run_job(job, round, thread, copies ? copies.at<double>(0, 0, team) : nullptr);
        }
      });
    }
    const auto queries = [&](int b) {
      return Range{batch_[b].q_start, batch_[b].q_start + batch_[b].q_extent};
    };
    const auto keys = [&](int b) {
      return Range{batch_[b].k_start, batch_[b].k_start + batch_[b].k_extent};
    };
    d_q_.combine(batch_.threads, schedule_, queries);
    d_k_.combine(batch_.threads, schedule_, keys);
    d_v_.combine(batch_.threads, schedule_, keys);
    for (int64_t table = 0; table < table_count_; ++table) {
      for (int64_t i = 0; i < table_size_; ++i) table_sums[i] += tables_[table * table_size_ + i];
    }
  }

 private:
  // One part of one key head.
  struct Share {
    int b, kv_head, query_part, key_part;
  };

  // Holds q's gradient from one round or part to the next. Within a block, it is summed in scratch.
  Accumulator query_accumulator() const {
    const int copies = schedule_.parts / schedule_.query_parts;
    const bool in_place = copies == 1 && (schedule_.rounds() == 1 || g_.q.dtype == kRealDType);
    return {g_.q, in_place ? Accumulator::kInPlace : Accumulator::kWhole, copies, 0};
  }

  Accumulator key_accumulator(const View& gradient) const {
    const int copies = schedule_.parts / schedule_.key_parts;
    if (copies == 1 && gradient.dtype == kRealDType && gradient.size[3] % kLanes == 0) {
      return {gradient, Accumulator::kInPlace, 1, 0};
    }
    const int threads = int(lesser<int64_t>(batch_.threads, schedule_.jobs()));
    const int64_t all_rows = gradient.size[0] * gradient.size[1] * gradient.size[2];
    if (schedule_.parts > 1 || int64_t(threads) * schedule_.longest_keys > all_rows) {
      return {gradient, Accumulator::kWhole, copies, 0};
    }
    return {gradient, Accumulator::kPerThread, threads, schedule_.longest_keys};
  }

  void run_job(int64_t job, int round, int thread, double* score_floats) const {
    batch_.keep_denormals_if_scaled();
    const Schedule& d = schedule_;
    const int part = int(job % d.parts), head_group = int(job / d.parts % d.head_groups);
    const int batch_group = int(job / d.parts / d.head_groups);
    double* table = tables_.data() + (int64_t(batch_group) * d.parts + part) * table_size_;
    const View d_q = d_q_.view(part, thread);
    // A group's sequences can differ in their arithmetic. Each kind is set up when it is first met.
    void* tiled_for[2] = {};

    const Range group = d.group(batch_group);
    for (int member = group.begin; member < group.end; ++member) {
      const int b = d.members[member];
      for (int h = head_group; h < p_.kv_heads; h += d.head_groups) {
        const Share share{b, h, part % d.query_parts, (part + round) % d.key_parts};
        const int start = batch_[b].k_start;
        const KeySums sums{d_k_.head(part, thread, b, h, start),
                           d_v_.head(part, thread, b, h, start), table, score_floats};
        if (round == 0) {
          clear(sums.k, p_.head_dim, share);
          clear(sums.v, p_.value_dim, share);
        }
        with_arithmetic<2>(batch_, b, [&](auto arithmetic) {
          using Tiled = TiledGradients<decltype(arithmetic)>;
          void*& tiled = tiled_for[word_for(batch_, b) != Word::kFloat];
          if (!tiled)
            tiled =
                new (scratch<Tiled>(1)) Tiled(call_, g_, arithmetic, visibility_, d.tiles_in_block);
          for (QueryBlock block = block_from(share, 0); block.tiles > 0;) {
            const QueryBlock next = block_from(share, block.first_tile + d.tiles_in_block);
            const QueryBlock ahead =
                next.tiles > 0 ? next : block_from(likely_after(share, member, group), 0);
            static_cast<Tiled*>(tiled)->run(block, ahead, sums, d_q, round > 0);
            block = next;
          }
        });
        if (d_k_.placement == Accumulator::kPerThread) write_out(sums.k, g_.k, share);
        if (d_v_.placement == Accumulator::kPerThread) write_out(sums.v, g_.v, share);
      }
    }
  }

  // The share's first block from tile `first` on. It has no tiles if there is none.
  QueryBlock block_from(const Share& share, int64_t first) const {
    const int size = schedule_.tiles_in_block;
    while (schedule_.part_of_block(first / size) != share.query_part) first += size;
    const int tiles = int(clamp<int64_t>(batch_.query_tiles(share.b) - first, 0, size));
    return {share.b, share.kv_head, first, tiles, share.key_part, schedule_.key_parts};
  }

  // The share that this thread will probably take next, for prefetching.
  Share likely_after(Share share, int member, Range group) const {
    if (schedule_.head_groups > 1 && member + 1 < group.end) {
      share.b = schedule_.members[member + 1];
    } else if (++share.kv_head == p_.kv_heads) {
      share.kv_head = 0;
      share.b = schedule_.members[(member + 1) % schedule_.member_count];
    }
    return share;
  }

  void clear(Lines<Real> sums, int width, const Share& share) const {
    if (!sums.data) return;
    const Sequence& s = batch_[share.b];
    const Vec start = splat(s.valid ? 0 : kNaN);
    const int step = schedule_.key_parts * kKeyTile;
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

  const AttentionCall& call_;
  const Gradients& g_;
  const Problem& p_;
  const Batch& batch_;
  const Visibility& visibility_;
  const Schedule& schedule_;
  const Accumulator d_q_, d_k_, d_v_;
  const int64_t table_size_, table_count_;
  const Buffer<double> tables_;  // the relative bias's gradient, from each batch group and part
};

inline void backward(const AttentionCall& call, const Gradients& g) {
  const Problem& p = call.problem;
  const Batch batch(call);
  const Visibility visibility(call, batch, true);
  batch.poison_gaps(g.q, p.cu_seqlens_q);
  batch.poison_gaps(g.k, p.cu_seqlens_k);
  batch.poison_gaps(g.v, p.cu_seqlens_k);
  const int64_t table_size = g.relative_bias ? p.heads * p.relative_bias.size[3] : 0;
  const Buffer<double> table(table_size);
  fill(table.data(), table_size, 0.0);
  const auto run = [&](const Schedule& schedule) {
    BackwardPass(call, g, batch, visibility, schedule).run(table.data());
  };
  // The longest sequences go first, for as long as those that remain would be dealt into many
  // parts.
  for (int limit = INT32_MAX;;) {
    const Schedule rest(batch, g, {0, limit});
    if (rest.parts <= 2) {
      if (rest.member_count > 0) run(rest);
      break;
    }
    const int shortest = greater(lesser(rest.longest_tiles, batch.threads) / 4, 2);
    run(Schedule(batch, g, {shortest, limit}));
    limit = shortest;
  }
  for (int64_t i = 0; i < table_size; ++i) g.relative_bias.at<Real>(0, 0, 0)[i] = Real(table[i]);
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
