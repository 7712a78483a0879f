// Finding keys and values: in place or in pages, and without the padding, which may hold NaN.
#pragma once

#include "common/sequence.h"
#include "cuda/tiles/tiles.cuh"

namespace fastattn::gpu {

// Pages have a power of two of rows.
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

// One warp starts copying kRows keys and values, which in a paged problem lie in one page.
template <int kRows, bool kGeneral, int kDim>
FASTATTN_DEVICE void copy_keys(Tile<kDim> k_tile, Tile<kDim> v_tile, int tile_row, const Problem& p,
                               const Sequence& s, int b, int kv_head, int first_key) {
  uint32_t present = first_rows(s.k_length - first_key);
  int64_t owner = b;
  int row = s.k_start + first_key;
  if constexpr (kGeneral) {
    if (p.page_table && present) {
      owner = page_in_slot(p, b, page_slot(p, first_key));
      row = first_key & (int(p.k.size[2]) - 1);
    }
    if (p.has_key_mask()) {
      const int key = lesser(first_key + lane_index(), p.max_k - 1);
      present &= ballot(load_global(p.mask.at<uint8_t>(b, 0, 0, key)));
    }
  }
  copy_rows<kRows>(k_tile, tile_row, rows_of(p.k, owner, kv_head, row), present);
  copy_rows<kRows>(v_tile, tile_row, rows_of(p.v, owner, kv_head, row), present);
}

}  // namespace fastattn::gpu
