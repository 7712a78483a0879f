// Cuts a forward pass into jobs.
#pragma once

#include "cpu/forward/attend.h"
#include "cpu/forward/decode.h"
#include "cpu/forward/weights.h"

namespace fastattn::cpu::FASTATTN_UNIT {

class ForwardJobs {
 public:
  explicit ForwardJobs(const Batch& batch) : batch_(batch), p_(batch.p), ends_(p_.batch) {
    // As many tiles as stay in the second-level cache, if that leaves enough jobs to end level.
    // Integers take less room, and each block has to round the keys again.
    const bool rounds = has_integer_sequences(batch);
    const int most = rounds ? kMostTilesInBlock : kMostTilesInBlock / 2;
    tiles_in_block_ = clamp(128 * most / (p_.head_dim + p_.value_dim), 2, most);
    const auto enough_jobs = [&] {
      return int64_t(rounds ? 6 : 3 * tiles_in_block_) * batch.threads;
    };
    while (count_jobs() < enough_jobs() && batch.threads > 1 && tiles_in_block_ > 1) {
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

  bool splits_keys() const { return most_parts_ > 1; }

  // Split-K: a sequence's keys are cut into parts about as long as those of the longest sequence.
  int parts_of(int b) const {
    if (!splits_keys()) return 1;
    return int(greater<int64_t>(ceil_div<int64_t>(int64_t(keys_of(b)) * most_parts_, longest_), 1));
  }

  bool decodes(int b) const { return has_few_queries(batch_[b]); }

  // In small pages, or in a (B,S,H,D) cache, the heads' rows lie side by side. A job that takes one
  // head would walk the page tables and open the rows of memory once for each.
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
    int b = 0;
    for (int last = p_.batch - 1; b < last;) {
      const int middle = b + (last - b) / 2;
      if (job < ends_[middle]) {
        last = middle;
      } else {
        b = middle + 1;
      }
    }
    job -= b > 0 ? ends_[b - 1] : 0;
    const int parts = parts_of(b);
    const int64_t number = job / parts;
    const int64_t blocks = blocks_of(b), size = block_size(b);
    // Last queries first: under a causal mask they take longest.
    const int64_t first = (blocks - 1 - number % blocks) * size;
    const int tiles = int(lesser(size, batch_.query_tiles(b) - first));
    return {b, int(number / blocks) * heads_in_job(b), first, tiles, int(job % parts), parts};
  }

 private:
  int keys_of(int b) const { return length(batch_[b].keys_seen_by_any(0, batch_[b].q_length)); }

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

inline void forward(const Call& call) {
  if (call.weights) return write_weights(call);
  const Batch batch(call);
  const ForwardJobs jobs(batch);
  const Visibility visibility(call, batch, !jobs.all_decode());
  const Output output(call, batch, jobs.splits_keys(), [&](int b) { return jobs.parts_of(b); });
  const int64_t count = jobs.count();
  parallel_for(batch.threads, count, [&](int64_t job, int) {
    batch.keep_denormals_if_scaled();
    const QueryBlock block = jobs.block(job);
    if (jobs.decodes(block.b)) {
      decode(batch, visibility, output, block, jobs.heads_in_job(block.b));
    } else {
      with_arithmetic<4>(batch, block.b, [&](const auto& arithmetic) {
        TiledAttention(arithmetic, visibility, output, block, jobs.block((job + 1) % count)).run();
      });
    }
  });
  if (!jobs.splits_keys()) return;
  parallel_for(batch.threads, count, [&](int64_t job, int) {
    const QueryBlock block = jobs.block(job);
    if (block.parts == 1 || block.part > 0) return;
    for (int h = block.kv_head; h < block.kv_head + jobs.heads_in_job(block.b); ++h) {
      for (int t = 0; t < block.tiles; ++t) {
        output.merge(batch.query_tile(block.b, h, block.first_tile + t), block.parts);
      }
    }
  });
}

// Counts the tiles that a forward pass visits.
inline Description describe(const Call& call) {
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
      const bool with_soft_masked =
          p.bias && (jobs.decodes(b) ||
                     visibility.needs_soft_masked_keys(
                         tile, call.stats.at<Real>(0, b, tile.h, s.q_start + tile.rows.begin)));
      const Range key_tiles = visibility.key_tiles(tile);
      for (int key_tile = key_tiles.begin; key_tile < key_tiles.end; ++key_tile) {
        visited += !visibility.span(tile, key_tile, with_soft_masked).keys.empty();
      }
    }
  }
  const Precision precision = !has_integer_sequences(batch) ? Precision::kExact
                              : batch.word == Word::kInt8   ? Precision::kInt8
                                                            : Precision::kHigh;
  return {all > 0 ? 1 - visited / all : 0, jobs.all_decode(), precision};
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
