// Which keys a tile of queries must visit.
//
// Keys are suppressed where a huge but finite bias covers them. They are left out only when a
// bound on their scores shows that each of their probabilities would come out as exactly 0.
#pragma once

#include "cpu/tiles/batch.h"
#include "cpu/tiles/scan.h"
#include "cpu/vectors/elementary.h"

namespace fastattn::cpu::FASTATTN_UNIT {

// The keys of one key tile that one query tile visits.
struct Span {
  Range keys;
  bool masked, biased;  // whether the mask, and the bias, must be read
};

// Query tiles that share a key head go over the keys in blocks, loading each key tile once.
constexpr int kMostTilesInBlock = 16;

// What a block does with one key tile.
struct Visit {
  int key_tile;
  Range keys;  // all that the spans cover
  Span spans[kMostTilesInBlock];
};

class Visibility {
 public:
  // Scans the mask and bias. `bound_scores` reads all of k and v, which pays only where many
  // queries share them.
  Visibility(const AttentionCall& call, const Batch& batch, bool bound_scores)
      : batch_(batch),
        p_(batch.p),
        own_tiles_(call.tiles ? 0 : scanned_tiles(p_)),
        mask_(mask_shape(p_), call.tiles ? call.tiles : own_tiles_.data()),
        bias_(p_.bias,
              (call.tiles ? call.tiles : own_tiles_.data()) + scanned_tiles(mask_shape(p_))),
        key_bounds_(p_.bias ? int64_t(p_.batch) * p_.kv_heads : 0) {
    if (!call.scanned) {
      p_.mask_cells ? mask_.scan_cells(p_, call.threads) : mask_.scan(call.threads);
      bias_.scan(call.threads);
    }
    has_suppressed_keys_ = bound_scores && bias_.has_suppressed_keys();
    if (has_suppressed_keys_) bound_keys();
  }

  // The key tiles that the queries see by position.
  Range key_tiles(const QueryTile& tile) const {
    const Range keys = batch_[tile.b].keys_seen_by_any(tile.rows.begin, tile.rows.end);
    if (keys.empty()) return {0, 0};
    return {keys.begin / kKeyTile, ceil_div(keys.end, kKeyTile)};
  }

  Span span(const QueryTile& tile, int key_tile, bool with_suppressed) const {
    const int first = key_tile * kKeyTile;
    Range keys = batch_[tile.b].keys_seen_by_any(tile.rows.begin, tile.rows.end);
    keys = intersection(keys, {first, first + kKeyTile});
    if (keys.empty()) return {keys, false, false};
    const auto narrow = [&](const TileMap& map) {
      const TileScan& scan = map.at(tile.b, tile.h, tile.index, key_tile);
      const bool widened = with_suppressed && scan.suppressed_max > -INFINITY;
      const Range kept =
          widened ? Range{scan.begin, scan.end} : Range{scan.live_begin, scan.live_end};
      keys = intersection(keys, {first + kept.begin, first + kept.end});
      return widened || !scan.is_full;
    };
    const bool masked = p_.is_masked() && narrow(mask_), biased = p_.bias && narrow(bias_);
    return {keys, masked, biased};
  }

  // Calls f(first lane, queries, span) for the whole tile, or, where the edge of what is visible
  // runs through it, for strips of its queries with their own keys. These may be none.
  template <class F>
  FASTATTN_INLINE void in_strips(const QueryTile& tile, const Span& span, bool with_suppressed,
                                 F f) const {
    constexpr int kHeight = greater(kStrip, 2 * kLanes);
    const int queries = length(tile.rows);
    Range keys[kQueryTile / kHeight];
    int scores = 0;
    for (int lane = 0; lane < queries; lane += kHeight) {
      const int end = lesser(lane + kHeight, queries);
      keys[lane / kHeight] = keys_of_strip(tile, span, with_suppressed, {lane, end});
      scores += (end - lane) * length(keys[lane / kHeight]);
    }
    // Smaller products run a little slower.
    const bool is_whole = scores > 0.92 * queries * length(span.keys);
    const int height = is_whole ? kQueryTile : kHeight;
    for (int lane = 0; lane < queries; lane += height) {
      const Range rows{tile.rows.begin + lane, tile.rows.begin + lesser(lane + height, queries)};
      f(lane, rows, Span{is_whole ? span.keys : keys[lane / kHeight], span.masked, span.biased});
    }
  }

  // The first of every `stride`th key tile that any of the items has to visit, or one with no keys.
  template <class Item>
  Visit first_visit(const Item* items, int count, Range key_tiles, int stride) const {
    Visit visit{};
    for (int tile = key_tiles.begin; tile < key_tiles.end && visit.keys.empty(); tile += stride) {
      visit.key_tile = tile;
      for (int t = 0; t < count; ++t) {
        visit.spans[t] = span(items[t].tile, tile, items[t].with_suppressed);
        visit.keys = hull(visit.keys, visit.spans[t].keys);
      }
    }
    return visit;
  }

  // Some keys that every query of the items sees, or none. They lie in one tile. Those that a
  // (B,1,1,S) mask hides may be among them, since they are read as zeros.
  template <class Item>
  Range keys_seen_by_all(const Item* items, int count) const {
    if (p_.relative_bias) return {0, 0};  // it may hold -inf
    Range seen{0, kMaxLength};
    for (int t = 0; t < count; ++t) {
      const QueryTile& tile = items[t].tile;
      if (tile.rows.empty()) continue;
      seen = intersection(seen, batch_[tile.b].keys_seen_by_all(tile.rows.begin, tile.rows.end));
    }
    seen.end = lesser(seen.end, batch_[items[0].tile.b].k_length);
    for (int key_tile = seen.begin / kKeyTile; key_tile * kKeyTile < seen.end; ++key_tile) {
      Range keys = intersection(seen, {key_tile * kKeyTile, (key_tile + 1) * kKeyTile});
      for (int t = 0; t < count && !keys.empty(); ++t) {
        if (items[t].tile.rows.empty()) continue;
        const Span own = span(items[t].tile, key_tile, false);
        const bool is_partial = own.biased || (own.masked && !p_.has_key_mask());
        keys = is_partial ? Range{0, 0} : intersection(keys, own.keys);
      }
      if (length(keys) >= kStrip) return keys;
    }
    return {0, 0};
  }

  // Whether the suppressed keys can matter, given a lower bound on each row's largest score.
  bool needs_suppressed_keys(const QueryTile& tile, const Real* row_max) const {
    if (!has_suppressed_keys_) return false;
    double suppressed_max = -INFINITY;
    const Range tiles = key_tiles(tile);
    for (int key_tile = tiles.begin; key_tile < tiles.end; ++key_tile) {
      suppressed_max = greater<double>(
          suppressed_max, bias_.at(tile.b, tile.h, tile.index, key_tile).suppressed_max);
    }
    if (suppressed_max == -INFINITY) return false;
    // The factors leave room for rounding.
    const double ceiling =
        0.999 * suppressed_max + 1.001 * (product_bound(tile) + position_bound(tile));
    for (int i = 0; i < length(tile.rows); ++i) {
      if (!(ceiling - row_max[i] < kUnderflow - 1)) return true;
    }
    return false;
  }

 private:
  Range keys_of_strip(const QueryTile& tile, const Span& span, bool with_suppressed,
                      Range lanes) const {
    const int row = tile.rows.begin, key_tile = span.keys.begin / kKeyTile;
    Range keys = batch_[tile.b].keys_seen_by_any(row + lanes.begin, row + lanes.end);
    const auto narrow = [&](const TileMap& map) {
      const TileScan& scan = map.at(tile.b, tile.h, tile.index, key_tile);
      Range kept{0, 0};
      for (int strip = lanes.begin / kStrip; strip * kStrip < lanes.end; ++strip) {
        kept = hull(kept, {scan.strips[strip].begin, scan.strips[strip].end});
      }
      const int first = key_tile * kKeyTile;
      keys = intersection(keys, {first + kept.begin, first + kept.end});
    };
    if (span.masked) narrow(mask_);
    if (span.biased && !with_suppressed) narrow(bias_);
    return intersection(keys, span.keys);
  }

  // Finds the largest magnitude in each head of k. A value that is not finite, in v too, makes it
  // NaN: it would reach the output through a probability of 0.
  void bound_keys() {
    parallel_for(batch_.threads, int64_t(p_.batch) * p_.kv_heads, [&](int64_t job, int) {
      constexpr int step = 16;
      const int b = int(job / p_.kv_heads), kv_head = int(job % p_.kv_heads);
      const int pitch = pitch_for(greater(p_.head_dim, p_.value_dim)), count = batch_[b].k_length;
      Real* rows = scratch(step * pitch);
      const auto largest_in = [&](const View& view) {
        Real largest = 0;
        for (int key = 0; key < count && largest == largest; key += step) {
          const Range keys{key, lesser(key + step, count)};
          batch_.load_keys(view, b, kv_head, keys, false, rows, pitch);
          largest =
              greater(largest_magnitude(rows, pitch, length(keys), int(view.size[3])), largest);
        }
        return largest;
      };
      key_bounds_[job] = largest_in(p_.k) + 0 * largest_in(p_.v);
    });
  }

  // A bound on the scaled products of the tile's queries with any key, or NaN.
  double product_bound(const QueryTile& tile) const {
    Real row[kMaxHeadDim];
    const Matrix query = batch_.queries(p_.q, tile);
    Vec largest = zero();
    double poison = 0;
    for (int i = 0; i < length(tile.rows); ++i) {
      load_matrix({query.at(i), query.dtype, 1, query.lanes, 0, query.lane_step}, row, 0);
      Vec sum = zero();
      for (int d = 0; d < p_.head_dim; d += kLanes) sum = sum + abs(load(row + d));
      const Real norm = sum_of_lanes(sum);
      largest = max(largest, splat(norm));
      poison += norm - norm;
    }
    const double key = key_bounds_[int64_t(tile.b) * p_.kv_heads + tile.h / p_.group_size()];
    const double product = (largest_lane(largest) + poison) * key;
    return product < 0.5 * FLT_MAX ? product * ::fabs(p_.scale) : NAN;
  }

  // A bound on what ALiBi and the relative bias add, or NaN.
  double position_bound(const QueryTile& tile) const {
    const Sequence& s = batch_[tile.b];
    const Range distances{-(tile.rows.end - 1 + s.offset), s.k_length - tile.rows.begin - s.offset};
    double bound = 0;
    if (p_.alibi_slopes) {
      const double slope = *p_.alibi_slopes.at<Real>(tile.b, tile.h, 0);
      bound = greater(-slope, 0.0) * greater(-distances.begin, distances.end) + (slope - slope);
    }
    if (p_.relative_bias) {
      const Real* table = p_.relative_bias.at<Real>(0, tile.h, 0);
      double largest = 0;
      for (int64_t i = 0; i < p_.relative_bias.size[3]; ++i) {
        if (table[i] != table[i]) return NAN;
        largest = greater<double>(largest, table[i]);
      }
      bound += largest;
    }
    return bound;
  }

  const Batch& batch_;
  const Problem& p_;
  Buffer<TileScan> own_tiles_;
  TileMap mask_, bias_;
  Buffer<Real> key_bounds_;
  bool has_suppressed_keys_;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
