// Cuts a forward pass into jobs.
#pragma once

#include "cpu/forward/attend.h"
#include "cpu/forward/decode.h"
#include "cpu/forward/shared_pages.h"
#include "cpu/forward/weights.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// The index of the first of `count` rising ends that lies above `job`. It leaves the job's number
// within that range.
inline int find_range(const int64_t* ends, int count, int64_t& job) {
  int found = 0;
  for (int last = count - 1; found < last;) {
    const int middle = found + (last - found) / 2;
    if (job < ends[middle]) {
      last = middle;
    } else {
      found = middle + 1;
    }
  }
  job -= found > 0 ? ends[found - 1] : 0;
  return found;
}

// The jobs for the keys that sequences share. They give the first parts of those sequences.
class SharedJobs {
 public:
  explicit SharedJobs(const Batch& batch)
      : batch_(batch), p_(batch.p), runs_(batch), parts_(runs_.count()), ends_(runs_.count()) {
    double total = 0;
    for (int run = 0; run < runs_.count(); ++run) total += double(jobs_in_part(run)) * tiles(run);
    for (int run = 0; run < runs_.count(); ++run) {
      const int first = runs_[run].outer < 0 ? 0 : parts_[runs_[run].outer].end;
      parts_[run] = {first, first + batch.parts_to_balance(total / tiles(run), tiles(run) / 2)};
      ends_[run] = count_ += jobs_in_part(run) * length(parts_[run]);
    }
  }

  int64_t count() const { return count_; }

  int parts_of(int b) const { return runs_.last_run(b) < 0 ? 0 : parts_[runs_.last_run(b)].end; }

  // Where the keys that only sequence b reads begin.
  int first_own_tile(int b) const {
    return runs_.last_run(b) < 0 ? 0 : runs_[runs_.last_run(b)].key_tiles.end;
  }

  void describe(int64_t number, DecodeJob& job) const {
    const int index = find_range(ends_.data(), runs_.count(), number);
    const SharedRun& run = runs_[index];
    const int parts = length(parts_[index]), group = p_.group_size();
    const int64_t blocks = blocks_of(index), block = number / parts % blocks;
    const int64_t all = int64_t(run.members) * group, first = all * block / blocks;
    const int kv_head = int(number / parts / blocks);
    job.count = int(all * (block + 1) / blocks - first);
    for (int t = 0; t < job.count; ++t) {
      const int b = runs_.member(run.first + int((first + t) / group));
      job.tiles[t] = batch_.query_tile(b, kv_head, (first + t) % group);
    }
    job.block = {job.tiles[0].b, kv_head, 0, job.count, int(number % parts), parts};
    job.key_tiles = job.block.own_run(run.key_tiles);
    job.block.part += parts_[index].begin;
    job.block.parts = parts_[index].end + 1;  // at least: each member has a part of its own too
  }

 private:
  int tiles(int run) const { return length(runs_[run].key_tiles); }

  int64_t blocks_of(int run) const {
    return ceil_div<int64_t>(int64_t(runs_[run].members) * p_.group_size(),
                             kMostDecodeRows / p_.max_q);
  }

  int64_t jobs_in_part(int run) const { return blocks_of(run) * p_.kv_heads; }

  const Batch& batch_;
  const Problem& p_;
  const SharedPages runs_;
  Buffer<Range> parts_;   // those that each run gives its members
  Buffer<int64_t> ends_;  // of each run's jobs
  int64_t count_ = 0;
};

// The jobs for the keys that are each sequence's own.
class ForwardJobs {
 public:
  const SharedJobs shared;

  explicit ForwardJobs(const Batch& batch)
      : shared(batch), batch_(batch), p_(batch.p), ends_(p_.batch) {
    // As many tiles as stay in the second-level cache, if that leaves enough jobs to balance the
    // threads. Integers take less room, and each block has to round the keys again.
    const bool rounds = has_integer_sequences(batch);
    const int most = rounds ? kMostTilesInBlock : kMostTilesInBlock / 2;
    tiles_in_block_ = clamp(128 * most / (p_.head_dim + p_.value_dim), 4, most);
    while (count_jobs() < 6 * int64_t(batch.threads) && batch.threads > 1 && tiles_in_block_ > 1) {
      tiles_in_block_ /= 2;
    }
    double total = 0;
    for (int b = 0; b < p_.batch; ++b) {
      const int keys = keys_of(b);
      total += double(keys) * double(blocks_of(b) * (p_.kv_heads / heads_in_job(b)));
      longest_ = greater(longest_, keys);
    }
    most_parts_ = batch.parts_to_balance(total / longest_, longest_ / (2 * kKeyTile));
    count_jobs();
  }

  int64_t count() const { return ends_[p_.batch - 1]; }

  bool splits_keys() const { return most_parts_ > 1 || shared.count() > 0; }

  // Split-K: a sequence's keys are cut into parts about as long as those of the longest sequence.
  int parts_of(int b) const {
    if (most_parts_ == 1) return 1;
    return int(greater<int64_t>(ceil_div<int64_t>(int64_t(keys_of(b)) * most_parts_, longest_), 1));
  }

  bool decodes(int b) const { return has_few_queries(batch_[b]); }

  // How many key heads a job takes. In small pages, or in a (B,S,H,D) cache, the heads' rows lie
  // side by side. A job that takes one head would walk the page tables and open the rows of memory
  // once for each.
  int heads_in_job(int b) const {
    const bool has_small_pages = p_.page_table && p_.k.size[2] < kKeyTile;
    if (!decodes(b) || !(has_small_pages || p_.k.stride[1] < p_.k.stride[2])) return 1;
    int heads = clamp(block_size(b) / p_.group_size(), 1, 8);
    while (p_.kv_heads % heads != 0) --heads;
    return heads;
  }

  bool all_decode() const {
    for (int b = 0; b < p_.batch; ++b) {
      if (batch_[b].q_length > 0 && !decodes(b)) return false;
    }
    return true;
  }

  QueryBlock block(int64_t job) const {
    const int b = find_range(ends_.data(), p_.batch, job);
    const int parts = parts_of(b);
    const int64_t number = job / parts;
    const int64_t blocks = blocks_of(b), size = block_size(b);
    // Last queries first: under a causal mask they take longest.
    const int64_t first = (blocks - 1 - number % blocks) * size;
    const int tiles = int(lesser(size, batch_.query_tiles(b) - first));
    return {b, int(number / blocks) * heads_in_job(b), first, tiles, int(job % parts), parts};
  }

  void describe(const QueryBlock& block, const Visibility& visibility, DecodeJob& job) const {
    job.count = block.tiles;
    for (int t = 0; t < block.tiles; ++t) {
      job.tiles[t] = batch_.query_tile(block.b, block.kv_head, block.first_tile + t);
    }
    const Range own{shared.first_own_tile(block.b), kMaxLength};
    job.key_tiles = block.own_run(intersection(visibility.key_tiles(job.tiles[0]), own));
    job.block = block;
    job.block.part += shared.parts_of(block.b), job.block.parts += shared.parts_of(block.b);
  }

 private:
  int keys_of(int b) const {
    const Range own{shared.first_own_tile(b) * kKeyTile, kMaxLength};
    return length(intersection(batch_[b].keys_seen_by_any(0, batch_[b].q_length), own));
  }

  int block_size(int b) const {
    return decodes(b) ? kMostDecodeRows / batch_[b].q_length : tiles_in_block_;
  }

  int64_t blocks_of(int b) const { return ceil_div<int64_t>(batch_.query_tiles(b), block_size(b)); }

  int64_t count_jobs() {
    int64_t total = 0;
    for (int b = 0; b < p_.batch; ++b) {
      ends_[b] = total += blocks_of(b) * (p_.kv_heads / heads_in_job(b)) * parts_of(b);
    }
    return total;
  }

  const Batch& batch_;
  const Problem& p_;
  int tiles_in_block_, longest_ = 1, most_parts_ = 1;
  Buffer<int64_t> ends_;  // of each sequence's jobs
};

inline void forward(const AttentionCall& call) {
  if (call.weights) return write_weights(call);
  const Batch batch(call);
  const ForwardJobs jobs(batch);
  const Visibility visibility(call, batch, !jobs.all_decode());
  const auto parts_of = [&](int b) { return jobs.shared.parts_of(b) + jobs.parts_of(b); };
  const Output output(call, batch, jobs.splits_keys(), parts_of);
  const int64_t count = jobs.count();
  const bool may_be_wide = (!call.stats || batch.p.page_table) && !batch.p.seed;
  if (jobs.shared.count() > 0) {
    parallel_for(batch.threads, jobs.shared.count(), [&](int64_t job, int) {
      batch.keep_denormals_if_scaled();
      DecodeJob rows;
      jobs.shared.describe(job, rows);
      decode(batch, visibility, output, rows, 1, may_be_wide);
    });
  }
  parallel_for(batch.threads, count, [&](int64_t job, int) {
    batch.keep_denormals_if_scaled();
    const QueryBlock block = jobs.block(job);
    if (jobs.decodes(block.b)) {
      DecodeJob rows;
      jobs.describe(block, visibility, rows);
      decode(batch, visibility, output, rows, jobs.heads_in_job(block.b), may_be_wide);
    } else {
      with_arithmetic<4>(batch, block.b, [&](const auto& arithmetic) {
        TiledAttention(arithmetic, visibility, output, block, jobs.block((job + 1) % count)).run();
      });
    }
  });
  if (!jobs.splits_keys()) return;
  // A few rows are merged sooner than the threads wake.
  const Problem& p = batch.p;
  const bool is_small = double(p.batch) * p.heads * p.max_q * p.value_dim < 16384;
  parallel_for(is_small ? 1 : batch.threads, count, [&](int64_t job, int) {
    const QueryBlock block = jobs.block(job);
    if (parts_of(block.b) == 1 || block.part > 0) return;
    for (int h = block.kv_head; h < block.kv_head + jobs.heads_in_job(block.b); ++h) {
      for (int t = 0; t < block.tiles; ++t) {
        output.merge(batch.query_tile(block.b, h, block.first_tile + t), parts_of(block.b));
      }
    }
  });
}

// Counts the tiles that a forward pass visits.
inline KernelDescription describe(const AttentionCall& call) {
  const Batch batch(call);
  const Problem& p = batch.p;
  const ForwardJobs jobs(batch);
  const Visibility visibility(call, batch, !jobs.all_decode());
  double all = 0, visited = 0;
  for (int b = 0; b < p.batch; ++b) {
    const Sequence& s = batch[b];
    all += double(batch.query_tiles(b)) * p.kv_heads * ceil_div(s.k_extent, kKeyTile);
    for (int64_t number = 0; number < batch.query_tiles(b) * p.kv_heads; ++number) {
      const QueryTile tile = batch.query_tile(b, int(number % p.kv_heads), number / p.kv_heads);
      const bool with_suppressed =
          p.bias && (jobs.decodes(b) ||
                     visibility.needs_suppressed_keys(
                         tile, call.stats.at<Real>(0, b, tile.h, s.q_start + tile.rows.begin)));
      const Range key_tiles = visibility.key_tiles(tile);
      for (int key_tile = key_tiles.begin; key_tile < key_tiles.end; ++key_tile) {
        visited += !visibility.span(tile, key_tile, with_suppressed).keys.empty();
      }
    }
  }
  const Precision precision = !has_integer_sequences(batch) ? Precision::kExact
                              : batch.word == Word::kInt8   ? Precision::kInt8
                                                            : Precision::kHigh;
  return {all > 0 ? 1 - visited / all : 0, jobs.all_decode(), precision};
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
