// Finding keys and values: in place or in pages, and without the padding, which may hold NaN.
#pragma once

#include "common/sequence.h"
#include "cuda/tiles/shared_tiles.cuh"

namespace fastattn::gpu {

// A key's slot in the page table. Pages have a power of two of rows.
FASTATTN_DEVICE int page_slot(const Problem& p, int key) { return key >> lowest_bit(p.k.size[2]); }

FASTATTN_DEVICE int64_t page_in_slot(const Problem& p, int b, int slot) {
  return load_global(p.page_table + int64_t(b) * page_slot(p, p.max_k) + slot);
}

// sequence(), which a page outside the pool also makes invalid. The whole block calls it.
FASTATTN_DEVICE Sequence sequence_with_pages(const Problem& p, int b, int threads) {
  Sequence s = sequence(p, b);
  if (!p.page_table) return s;
  const int slots = page_slot(p, s.k_length + int(p.k.size[2]) - 1);
  bool bad = false;
  for (int slot = thread_index(); slot < slots; slot += threads) {
    bad |= uint64_t(page_in_slot(p, b, slot)) >= uint64_t(p.k.size[0]);
  }
  if (sync_block_any(bad)) {
    s.valid = false;
    s.q_length = s.k_length = 0;
  }
  return s;
}

// Lets one warp copy kRows keys and values at a time, which in a paged problem lie in one page.
template <int kRows, bool kMayBePaged>
class KeyReader {
 public:
  FASTATTN_DEVICE KeyReader(const Problem& p, const Sequence& s, int b, int kv_head)
      : p_(p), s_(s), b_(b), k_(p.k, b, kv_head, s.k_start), v_(p.v, b, kv_head, s.k_start) {}

  // Starts copying the keys and values. Without `masked`, the mask is known to show them all.
  template <int kDim>
  FASTATTN_DEVICE void copy(Tile<kDim> k_tile, Tile<kDim> v_tile, int tile_row, int first_key,
                            bool masked) const {
    const int count = s_.k_length - first_key;
    int64_t pages = 0;
    int row = first_key;
    if (kMayBePaged && p_.page_table && count > 0) {
      pages = page_in_slot(p_, b_, page_slot(p_, first_key)) - b_;
      row = first_key & (int(p_.k.size[2]) - 1);
    }
    uint32_t present = uint32_t(uint64_t(1) << clamp(count, 0, 32)) - 1;
    if (masked && p_.has_key_mask()) {
      const int key = lesser(first_key + lane_index(), p_.max_k - 1);
      present &= ballot(load_global(p_.mask.at<uint8_t>(opaque(b_), 0, 0, key)));
    }
    const auto is_present = [&](int row) -> bool { return present & 1u << row; };
    k_.copy(k_tile, tile_row, row, is_present, pages);
    // On sm_75 copies pass through registers, and at this width both at once would spill.
    if constexpr (kTuring && kDim == 256) sync_warp();
    v_.copy(v_tile, tile_row, row, is_present, pages);
  }

 private:
  const Problem& p_;
  const Sequence& s_;
  int b_;
  RowReader<kRows> k_, v_;
};

}  // namespace fastattn::gpu
