// Writes new tokens into a cache: their bytes, whatever the dtype, or fp32 rounded to int8.
#pragma once

#include <cstring>
#include <utility>
#include <vector>

#include "common/from_python.h"
#include "cpu/api.h"
#include "cpu/quantize.h"
#include "cpu/runtime/runtime.h"

namespace fastattn::cpu {

// A tensor of (blocks, heads, tokens, width), with strides in bytes.
struct TokenRows {
  char* data;
  int64_t size[4], stride[4], element_size;

  TokenRows(py::handle object, bool has_tokens_before_heads) {
    const dlpack::Tensor tensor = read_tensor(object);
    if (tensor.rank != 4 || tensor.device_type != dlpack::kCpu) {
      throw py::value_error("a cache and its new tokens must be CPU tensors of rank 4");
    }
    data = static_cast<char*>(data_of(tensor));
    element_size = tensor.bits / 8;
    for (int axis = 0; axis < 4; ++axis) {
      size[axis] = tensor.shape[axis];
      stride[axis] = tensor.strides[axis] * element_size;
    }
    if (has_tokens_before_heads) {
      std::swap(size[1], size[2]);
      std::swap(stride[1], stride[2]);
    }
  }

  char* row(int64_t block, int64_t head, int64_t token) const {
    return data + block * stride[0] + head * stride[1] + token * stride[2];
  }
};

// One append to a cache. `append` of fastattn/cache/writing.py documents the members.
struct Append {
  std::vector<TokenRows> caches, sources;  // with int8 caches, their scales follow them
  int64_t* lengths = nullptr;
  const int64_t *counts = nullptr, *page_table = nullptr, *rows = nullptr;
  int64_t table_width = 0, capacity = 0;

  void check_rounding() const {
    if (caches.size() == sources.size()) return;
    bool is_valid = caches.size() == 2 * sources.size();
    for (size_t i = 0; is_valid && i < sources.size(); ++i) {
      const auto is_dense = [](const TokenRows& rows, int64_t size) {
        return rows.element_size == size && (rows.stride[3] == size || rows.size[3] == 1);
      };
      is_valid = is_dense(sources[i], 4) && is_dense(caches[i], 1) &&
                 is_dense(caches[sources.size() + i], 4);
    }
    if (!is_valid) throw py::value_error("only dense rows of fp32 are rounded to int8");
  }

  // Writes every sequence and gives -1, or writes nothing and gives the first that has no room.
  int64_t run(int threads) const {
    const int64_t batch = sources[0].size[0], heads = sources[0].size[1];
    int64_t tokens = 0;
    for (int64_t b = 0; b < batch; ++b) {
      if (!fits(b)) return b;
      tokens += count(b);
    }
    const bool is_small = tokens * heads * sources[0].size[3] < kElementsForThreads;
    parallel_for(is_small ? 1 : threads, is_small ? 1 : batch * heads, [&](int64_t job, int) {
      const int64_t end = is_small ? batch * heads : job + 1;
      for (; job < end; ++job) write(job / heads, job % heads);
    });
    for (int64_t b = 0; b < batch; ++b) lengths[b] += count(b);
    return -1;
  }

 private:
  static constexpr int64_t kElementsForThreads = 1 << 15;

  int64_t count(int64_t b) const { return counts ? counts[b] : sources[0].size[2]; }
  int64_t block_size() const { return caches[0].size[2]; }
  bool is_block(int64_t block) const { return 0 <= block && block < caches[0].size[0]; }

  int64_t block_of(int64_t b, int64_t slot) const {
    return page_table ? page_table[b * table_width + slot] : rows ? rows[b] : b;
  }

  bool fits(int64_t b) const {
    const int64_t room = lesser(capacity, block_size() * (page_table ? table_width : 1));
    if (count(b) < 0 || count(b) > sources[0].size[2]) return false;
    if (lengths[b] < 0 || lengths[b] > room - count(b)) return false;
    for (int64_t slot = 0; slot * block_size() < lengths[b] + count(b); ++slot) {
      if (!is_block(block_of(b, slot))) return false;
    }
    return true;
  }

  void write(int64_t b, int64_t head) const {
    for (int64_t token = 0; token < count(b); ++token) {
      const int64_t position = lengths[b] + token, block = block_of(b, position / block_size());
      for (size_t i = 0; i < sources.size(); ++i) {
        const TokenRows &cache = caches[i], &source = sources[i];
        char* const to = cache.row(block, head, position % block_size());
        const char* const from = source.row(b, head, token);
        if (caches.size() > sources.size()) {
          char* const scale = caches[sources.size() + i].row(block, head, position % block_size());
          *reinterpret_cast<float*>(scale) = quantize(reinterpret_cast<const float*>(from),
                                                      cache.size[3], reinterpret_cast<int8_t*>(to));
          continue;
        }
        const int64_t size = cache.element_size;
        if (cache.stride[3] == size && source.stride[3] == size) {
          std::memmove(to, from, cache.size[3] * size);
          continue;
        }
        for (int64_t column = 0; column < cache.size[3]; ++column) {
          std::memmove(to + column * cache.stride[3], from + column * source.stride[3], size);
        }
      }
    }
  }
};

// (caches, new tokens, lengths, counts, page table, rows, capacity, whether tokens precede heads,
// threads)
inline py::object append(const py::handle* arguments) {
  Append call;
  const bool has_tokens_before_heads = read_flag(arguments[7]);
  call.caches.reserve(4), call.sources.reserve(2);
  for (py::handle cache : arguments[0]) call.caches.emplace_back(cache, has_tokens_before_heads);
  for (py::handle source : arguments[1]) call.sources.emplace_back(source, has_tokens_before_heads);
  call.check_rounding();
  call.lengths = read_pointer<int64_t>(arguments[2]);
  call.counts = read_pointer<const int64_t>(arguments[3]);
  call.page_table = read_pointer<const int64_t>(arguments[4]);
  call.rows = read_pointer<const int64_t>(arguments[5]);
  call.capacity = read_integer(arguments[6]);
  if (!arguments[4].is_none()) call.table_width = read_tensor(arguments[4]).shape[1];
  const int threads = int(read_integer(arguments[8]));
  return py::int_(without_gil([&] { return call.run(threads); }));
}

// flash-attn's decoding step. Its q, caches and output have tokens before heads.
class FlashStep {
 public:
  // (k cache, v cache, k, v, the caches' int32 or int64 lengths). It turns `call` into our layout.
  FlashStep(const py::handle* arguments, AttentionCall& call) {
    Problem& p = call.problem;
    for (View* view : {&p.q, &p.k, &p.v, &call.out}) {
      std::swap(view->size[1], view->size[2]);
      std::swap(view->stride[1], view->stride[2]);
    }
    p.heads = int(p.q.size[1]), p.kv_heads = int(p.k.size[1]);
    const View starts = read_view(arguments[4], "B...");
    for (int b = 0; b < p.batch; ++b) {
      lengths_.push_back(starts.dtype == DType::kInt32 ? *starts.at<int32_t>(b, 0, 0)
                                                       : *starts.at<int64_t>(b, 0, 0));
    }
    for (int i = 0; i < 2; ++i) {
      append_.caches.emplace_back(arguments[i], true);
      append_.sources.emplace_back(arguments[2 + i], true);
    }
    p.kv_lengths = append_.lengths = lengths_.data();
    append_.capacity = p.max_k;
  }

  // Appends the new tokens. False, with nothing written, if a sequence has no room.
  bool append(int threads) const { return append_.run(threads) < 0; }

 private:
  std::vector<int64_t> lengths_;
  Append append_;
};

}  // namespace fastattn::cpu
