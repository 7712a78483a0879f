// Where one sequence of a batch lies, and which keys its queries see by position alone.
#pragma once

#include "common/problem.h"

namespace fastattn {

struct Range {
  int begin, end;

  FASTATTN_INLINE bool empty() const { return end <= begin; }
  FASTATTN_INLINE bool contains(int index) const { return begin <= index && index < end; }
};

struct Sequence {
  int q_start, q_extent, q_length;  // its first row, the rows it owns, and how many are valid
  int k_start, k_extent, k_length;
  int offset, left, right;
  bool valid;  // if not, both lengths are 0, and the rows it owns are to be filled with NaN

  // The keys that at least one of the queries [begin, end) sees.
  FASTATTN_INLINE Range keys_seen_by_any(int begin, int end) const {
    end = lesser(end, q_length);
    if (end <= begin) return {0, 0};
    return within(begin + offset - left, end + offset + right, k_length);
  }

  // The keys that every valid query of [begin, end) sees.
  FASTATTN_INLINE Range keys_seen_by_all(int begin, int end) const {
    end = lesser(end, q_length);
    if (end <= begin) return {0, 0};
    return within(end - 1 + offset - left, begin + 1 + offset + right, k_length);
  }

  // The queries that see at least one of the keys [begin, end).
  FASTATTN_INLINE Range queries_seeing_any(int begin, int end) const {
    end = lesser(end, k_length);
    if (end <= begin) return {0, 0};
    return within(begin - offset - right, end - offset + left, q_length);
  }

  // The queries that see every valid key of [begin, end).
  FASTATTN_INLINE Range queries_seeing_all(int begin, int end) const {
    end = lesser(end, k_length);
    if (end <= begin) return {0, 0};
    return within(end - 1 - offset - right, begin + 1 - offset + left, q_length);
  }

 private:
  static FASTATTN_INLINE Range within(int begin, int end, int length) {
    begin = clamp(begin, 0, length);
    return {begin, clamp(end, begin, length)};
  }
};

// Reads one side of sequence b. Python cannot check values that live on a GPU, so this does.
FASTATTN_INLINE bool read_span(const int64_t* cu_seqlens, const int64_t* lengths, int b,
                               int longest, int64_t total, int& start, int& extent, int& length) {
  start = extent = length = 0;
  if (cu_seqlens) {
    const int64_t begin = cu_seqlens[b], end = cu_seqlens[b + 1];
    if (begin < 0 || end < begin || end > total || end - begin > longest) return false;
    start = int(begin);
    extent = int(end - begin);
  } else {
    extent = longest;
  }
  const int64_t wanted = lengths ? lengths[b] : extent;
  if (wanted < 0 || wanted > extent) return false;
  length = int(wanted);
  return true;
}

FASTATTN_INLINE Sequence sequence(const Problem& p, int b) {
  Sequence s;
  s.valid = read_span(p.cu_seqlens_q, p.q_lengths, b, p.max_q, p.q.size[2], s.q_start, s.q_extent,
                      s.q_length);
  s.valid &= read_span(p.cu_seqlens_k, p.kv_lengths, b, p.max_k, p.k.size[2], s.k_start, s.k_extent,
                       s.k_length);
  const int64_t offset = p.q_offsets    ? p.q_offsets[b]
                         : p.align_ends ? s.k_length - s.q_length
                                        : p.q_offset;
  s.valid &= -kMaxLength <= offset && offset <= kMaxLength;
  s.offset = s.valid ? int(offset) : 0;
  s.left = p.left;
  s.right = p.right;
  if (!s.valid) s.q_length = s.k_length = 0;
  return s;
}

}  // namespace fastattn
