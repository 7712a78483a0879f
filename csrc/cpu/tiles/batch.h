// The sequences of a call: where their rows lie, and how much work they are.
#pragma once

#include "cpu/api.h"
#include "cpu/matrices/product.h"

namespace fastattn::cpu::FASTATTN_UNIT {

constexpr int kQueryPitch = pitch_for(kQueryTile);
constexpr int kKeyPitch = pitch_for(kKeyTile);
// Holds a tile either way round.
constexpr int kTileSize = greater(kKeyTile * kQueryPitch, kQueryTile* kKeyPitch);

// Up to kQueryTile queries of one head.
struct QueryTile {
  int b, h, index;
  Range rows;   // the valid ones
  Range owned;  // with those past the sequence's length
};

// Some tiles of queries that share a key head, against one of several parts of the keys.
struct QueryBlock {
  int b, kv_head;
  int64_t first_tile;
  int tiles;
  int part, parts;

  // This part's run of key tiles in a forward pass. A backward pass takes them round-robin.
  Range own_run(Range key_tiles) const {
    const int64_t count = length(key_tiles);
    return {key_tiles.begin + int(count * part / parts),
            key_tiles.begin + int(count * (part + 1) / parts)};
  }
};

class Batch {
 public:
  const Problem& p;
  double work = 0;   // about the multiply-adds of a forward pass
  int64_t keys = 0;  // the valid ones of all sequences
  int threads;
  const Word word;  // for the sequences that gain from it
  const bool rounds_at_any_size;

  explicit Batch(const AttentionCall& call)
      : p(call.problem),
        word(fastest_word(call)),
        rounds_at_any_size(call.rounds_at_any_size),
        sequences_(p.batch) {
    for (int b = 0; b < p.batch; ++b) {
      Sequence& s = sequences_[b] = sequence(p, b);
      if (p.page_table && !has_valid_pages(b)) {
        s.valid = false;
        s.q_length = s.k_length = 0;
      }
      work += work_of(s);
      keys += s.k_length;
    }
    // Below this, waking the threads takes longer than they save.
    threads = work < 3e5 ? 1 : call.threads;
  }

  const Sequence& operator[](int b) const { return sequences_[b]; }

  double work_of(const Sequence& s) const {
    // Reading a key costs as much as several queries do.
    const double keys = length(s.keys_seen_by_any(0, s.q_length));
    return (double(s.q_length) * p.heads + 8.0 * p.kv_heads) * keys * (p.head_dim + p.value_dim);
  }

  // The number of query tiles that share a key head. They are numbered with the heads innermost.
  int64_t query_tiles(int b) const {
    return int64_t(ceil_div(sequences_[b].q_extent, kQueryTile)) * p.group_size();
  }

  QueryTile query_tile(int b, int kv_head, int64_t number) const {
    const Sequence& s = sequences_[b];
    const int group = p.group_size(), index = int(number / group), first = index * kQueryTile;
    const Range owned{first, lesser(first + kQueryTile, s.q_extent)};
    return {b, kv_head * group + int(number % group), index,
            Range{first, clamp(s.q_length, first, owned.end)}, owned};
  }

  // The valid rows of a tile in q, or in a tensor that has q's rows.
  Matrix queries(const View& view, const QueryTile& tile) const {
    return rows_of(view, tile.b, tile.h, sequences_[tile.b].q_start, tile.rows);
  }

  // The rows of a tile past the sequence's length.
  Matrix padding(const View& view, const QueryTile& tile) const {
    return rows_of(view, tile.b, tile.h, sequences_[tile.b].q_start,
                   {tile.rows.end, tile.owned.end});
  }

  // Calls f(rows, index of the first within `keys`) for each run of k or v that lies in one page.
  template <class F>
  void for_each_run(const View& view, int b, int kv_head, Range keys, F f) const {
    if (!p.page_table) return f(rows_of(view, b, kv_head, sequences_[b].k_start, keys), 0);
    const int page_size = int(view.size[2]);
    const int64_t* page = pages_of(b) + keys.begin / page_size;
    for (int key = keys.begin, row = key % page_size; key < keys.end; row = 0) {
      const int count = lesser(page_size - row, keys.end - key);
      f(rows_of(view, *page++, kv_head, row, {0, count}), key - keys.begin);
      key += count;
    }
  }

  // Calls f(index within `keys`) for each key that a (B,1,1,S) mask hides. It may hold NaN.
  template <class F>
  void for_each_hidden_key(int b, Range keys, F f) const {
    if (!p.has_key_mask()) return;
    const uint8_t* flags = p.mask.at<uint8_t>(b, 0, 0);
    for (int key = keys.begin; key < keys.end; ++key) {
      if (!flags[key * p.mask.stride[3]]) f(key - keys.begin);
    }
  }

  // The scales of up to a tile of int8 rows of k or v. A hidden key's is 0.
  void load_scales(const View& view, int b, int kv_head, Range keys, Real* to) const {
    const View& scales = &view == &p.k ? p.k_scales : p.v_scales;
    for_each_run(scales, b, kv_head, keys, [&](const Matrix& rows, int first) {
      const float* from = reinterpret_cast<const float*>(rows.data);
      const int64_t step = rows.line_step / int64_t(sizeof(float));
      // Written with a step in elements, the loop is vectorised where that is 1.
      for (int j = 0, count = rows.lines; j < count; ++j) to[first + j] = from[j * step];
    });
    for_each_hidden_key(b, keys, [&](int key) { to[key] = 0; });
  }

  // Rows of k or v, as numbers or as words for a sum along each. Hidden keys become zeros.
  void load_keys(const View& view, int b, int kv_head, Range keys, bool as_words, Real* to,
                 int pitch) const {
    for_each_run(view, b, kv_head, keys, [&](const Matrix& rows, int first) {
      Real* target = to + first * pitch;
      as_words ? load_words(rows, false, target, pitch) : load_matrix(rows, target, pitch);
    });
    if (view.dtype == DType::kInt8) {
      Real scales[kKeyTile];
      load_scales(view, b, kv_head, keys, scales);
      for (int key = 0; key < length(keys); ++key) {
        for (int at = key * pitch; at < key * pitch + view.size[3]; at += kLanes) {
          store(to + at, load(to + at) * splat(scales[key]));
        }
      }
    }
    for_each_hidden_key(b, keys, [&](int key) { fill(to + key * pitch, pitch, Real(0)); });
  }

  // As `load_keys`, but rows that are fit for a product stay where they lie.
  Lines<const Real> read_keys(const View& view, int b, int kv_head, Range keys, bool as_words,
                              int widest, Real* room, int pitch) const {
    if (!p.page_table) {
      const Matrix rows = rows_of(view, b, kv_head, sequences_[b].k_start, keys);
      bool is_fit = is_fit_for_product(rows, widest);
      if (is_fit) for_each_hidden_key(b, keys, [&](int) { is_fit = false; });
      if (is_fit) return in_place(rows);
    }
    load_keys(view, b, kv_head, keys, as_words, room, pitch);
    return {room, pitch};
  }

  // Queues the keys and their values for prefetching.
  void look_ahead(Lookahead& ahead, int b, int kv_head, Range keys) const {
    keys.end = lesser(keys.end, sequences_[b].k_length);
    if (keys.empty()) return;
    const auto add = [&](const Matrix& rows, int) { ahead.add(rows); };
    for_each_run(p.k, b, kv_head, keys, add);
    for_each_run(p.v, b, kv_head, keys, add);
  }

  // Fills a tensor with NaN if the unchecked offsets of a packed batch leave rows unowned.
  void poison_gaps(const View& view, const int64_t* cu_seqlens) const {
    if (!view || !has_gaps(cu_seqlens, view.size[2])) return;
    for (int h = 0; h < view.size[1]; ++h) {
      fill_matrix(rows_of(view, 0, h, 0, {0, int(view.size[2])}), kNaN);
    }
  }

  bool has_gaps(const int64_t* cu_seqlens, int64_t total) const {
    if (!cu_seqlens) return false;
    bool tiled = cu_seqlens[0] == 0 && cu_seqlens[p.batch] == total;
    for (int b = 0; b < p.batch; ++b) tiled &= sequences_[b].valid;
    return !tiled;
  }

  // Stops flushing denormals under an extreme scale, which would bring some back into range.
  void keep_denormals_if_scaled() const {
    if (has_extreme_scale()) keep_denormals();
  }

  // Into how many parts to cut `units` equal pieces of work, so that few threads stand idle.
  int parts_to_balance(double units, int most) const {
    int best = 1;
    double best_use = 0;
    for (int parts = 1; parts <= lesser(most, threads) && best_use < 0.85; ++parts) {
      const double turns = units * parts / threads, use = turns / ::ceil(turns - 1e-6);
      if (use > best_use + 0.01) best = parts, best_use = use;
    }
    return best;
  }

 private:
  bool has_extreme_scale() const {
    const double size = ::fabs(p.scale);
    return size > 0x1p30 || (size < 0x1p-30 && size > 0);
  }

  Word fastest_word(const AttentionCall& call) const {
    if (p.precision == Precision::kExact || has_extreme_scale()) return Word::kFloat;
    if (call.has_dot_products) {
      if (p.precision == Precision::kInt8 && is_built(Word::kInt8)) return Word::kInt8;
      if (is_built(Word::kInt16)) return Word::kInt16;
    }
    return is_built(Word::kInt16WithoutVnni) ? Word::kInt16WithoutVnni : Word::kFloat;
  }

  const int64_t* pages_of(int b) const { return p.page_table + b * (p.max_k / p.k.size[2]); }

  bool has_valid_pages(int b) const {
    const int64_t used = ceil_div<int64_t>(sequences_[b].k_length, p.k.size[2]);
    const int64_t* pages = pages_of(b);
    for (int64_t slot = 0; slot < used; ++slot) {
      if (pages[slot] < 0 || pages[slot] >= p.k.size[0]) return false;
    }
    return true;
  }

  Buffer<Sequence> sequences_;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
