// Lets an additive mask of finfo.min or -1e9 skip tiles as one of -inf does.
//
// A finite bias hides nothing by itself. A cell whose bias is nowhere above kMaskingBias is hidden
// only if bounds on the scores show that each of its weights is exactly 0 in fp32: every query must
// also see a key whose score is sure to be far higher. Any NaN or infinity makes the proof fail.
#include "cuda/launch/dispatch.cuh"
#include "cuda/scores/scores.cuh"

namespace fastattn::gpu {
namespace {

constexpr int kBoundThreads = kWarpSize;
constexpr float kUnderflow = -105;  // exp() of less is 0, even with denormals
constexpr float kSlack = 1e-3f;     // relative room for rounding

// Calls use(magnitude) for each element of a chunk, with NaN as infinity.
template <class Use>
FASTATTN_DEVICE void for_magnitudes(const Element* source, DType dtype, Use use) {
  const Chunk chunk = load_global(reinterpret_cast<const Chunk*>(source));
  FASTATTN_UNROLL
  for (int n = 0; n < kChunkElements; ++n) {
    use(fminf(fabsf(widen_as(dtype, Element(chunk.pairs[n / 2] >> n % 2 * 16))), kInfinity));
  }
}

// The largest magnitude in `count` rows from `first` on. A whole warp calls this.
FASTATTN_DEVICE float largest_in_rows(const View& tensor, int b, int h, int first, int count) {
  const int chunks = int(tensor.size[3]) / kChunkElements;
  float largest = 0;
  for (int item = lane_index(); item < count * chunks; item += kWarpSize) {
    const Element* source = tensor.at<Element>(b, h, first + item / chunks);
    for_magnitudes(source + item % chunks * kChunkElements, tensor.dtype,
                   [&](float x) { largest = fmaxf(largest, x); });
  }
  return warp_max(largest);
}

// A warp bounds one cell's keys. A value that is not finite would reach the output even through a
// weight of 0, so it makes the bound infinite too.
FASTATTN_KERNEL(kBoundThreads, 1) bound_keys_kernel(FASTATTN_ARGUMENTS UnderflowProof a) {
  const Problem& p = a.problem;
  const View& bounds = a.buffers.key_bounds;
  int b = block_index();
  const int across = take(b, bounds.size[3]), kv_head = take(b, p.kv_heads);
  const Sequence s = sequence(p, b);
  const int first = across * kCellSide, count = clamp(s.k_length - first, 0, int(kCellSide));
  const float keys = largest_in_rows(p.k, b, kv_head, s.k_start + first, count);
  const float values = largest_in_rows(p.v, b, kv_head, s.k_start + first, count);
  if (lane_index() != 0) return;
  store_global(bounds.at<float>(b, kv_head, 0, across), values < kInfinity ? keys : kInfinity);
}

// The proof for query i of one head.
class QueryProof {
 public:
  FASTATTN_DEVICE QueryProof(const UnderflowProof& a, const Sequence& s, int b, int h, int i)
      : p_(a.problem), buffers_(a.buffers), s_(s), b_(b), h_(h), i_(i) {}

  // Whether all the weights of this query in masking cells are 0.
  FASTATTN_DEVICE bool holds() const {
    const Range keys = s_.keys_seen_by_any(i_, i_ + 1);
    if (keys.empty()) return true;
    const Range cells{keys.begin / kCellSide, ceil_div(keys.end, int(kCellSide))};
    float masked_peak = -kInfinity, key_bound = 0;
    for (int cell = cells.begin; cell < cells.end; ++cell) {
      if (peak(cell) <= kMaskingBias) masked_peak = fmaxf(masked_peak, peak(cell));
      const float* bound = buffers_.key_bounds.at<float>(b_, h_ / p_.group_size(), 0, cell);
      key_bound = fmaxf(key_bound, load_global(bound));
    }
    if (masked_peak == -kInfinity) return true;

    // But for its bias, a score lies within `reach` of 0.
    const float reach = (1 + kSlack) * (product_bound(key_bound) + position_bound(keys));
    const float needed_bias = (1 - kSlack) * masked_peak + 2 * reach - kUnderflow;
    if (!(reach < kInfinity)) return false;
    for (int cell = cells.begin; cell < cells.end; ++cell) {
      if (peak(cell) <= kMaskingBias) continue;
      const int end = lesser((cell + 1) * kCellSide, keys.end);
      for (int j = greater(cell * kCellSide, keys.begin); j < end; ++j) {
        const float bias = visible_bias(j);
        if (bias - kSlack * fabsf(bias) > needed_bias) return true;
      }
    }
    return false;
  }

  FASTATTN_DEVICE float peak(int cell) const {
    return load_global(buffers_.bias_peaks.at<float>(b_, h_, i_ / kCellSide, cell));
  }

 private:
  FASTATTN_DEVICE float visible_bias(int j) const {
    if (p_.mask && !load_global(p_.mask.at<uint8_t>(b_, h_, i_, j))) return -kInfinity;
    if (p_.mask_cells && !(p_.mask_word(b_, h_, i_, j / 32 * 32) >> j % 32 & 1)) return -kInfinity;
    return load_bias(p_.bias, p_.bias.offset(b_, h_, i_, j));
  }

  // A bound on the scaled products with keys whose elements are at most `key_bound`. A softcap only
  // lowers them.
  FASTATTN_DEVICE float product_bound(float key_bound) const {
    const Element* query = p_.q.at<Element>(b_, h_, s_.q_start + i_);
    float norm = 0;
    for (int column = 0; column < p_.head_dim; column += kChunkElements) {
      for_magnitudes(query + column, p_.q.dtype, [&](float x) { norm += x; });
    }
    const float product = norm * key_bound;
    return product < 1e38f ? product * fabsf(float(p_.scale)) : kInfinity;
  }

  // A bound on what ALiBi and the relative bias add.
  FASTATTN_DEVICE float position_bound(Range keys) const {
    float alibi = 0, relative = 0;
    if (p_.alibi_slopes) {
      const int position = i_ + s_.offset;
      alibi = fabsf(load_global(p_.alibi_slopes.at<float>(b_, h_, 0))) *
              greater(position - keys.begin, keys.end - position);
    }
    for (int n = 0; n < p_.relative_bias.size[3]; ++n) {
      const float entry = load_global(p_.relative_bias.at<float>(0, h_, 0, n));
      relative = fmaxf(relative, fminf(fabsf(entry), kInfinity));
    }
    return alibi + relative;
  }

  const Problem& p_;
  const ScanBuffers& buffers_;
  const Sequence& s_;
  int b_, h_, i_;
};

// Hides the masking cells where the proof holds. A block takes one row of cells of one head, and a
// thread one of its queries.
FASTATTN_KERNEL(kCellSide, 1) prove_kernel(FASTATTN_ARGUMENTS UnderflowProof a) {
  const View& result = a.buffers.block_mask.bias_cells;
  int b = block_index();
  const int down = take(b, result.size[2]), h = take(b, a.problem.heads);
  const Sequence s = sequence(a.problem, b);
  const QueryProof proof(a, s, b, h, down * kCellSide + thread_index());
  const bool is_proved = !sync_block_any(!proof.holds());
  for (int across = thread_index(); across < result.size[3]; across += kCellSide) {
    uint8_t state = load_global(a.buffers.scanned_bias_cells.at<uint8_t>(b, h, down, across));
    if (is_proved && proof.peak(across) <= kMaskingBias) state &= ~kShowsSome;
    store_global(result.at<uint8_t>(b, h, down, across), state);
  }
}

}  // namespace

void launch(const Queue& queue, const UnderflowProof& arguments) {
  const Problem& p = arguments.problem;
  const int64_t* cells = arguments.buffers.block_mask.bias_cells.size;
  launch_kernel<bound_keys_kernel>(queue, block_count({p.batch, p.kv_heads, cells[3]}),
                                   kBoundThreads, 0, arguments);
  launch_kernel<prove_kernel>(queue, block_count({p.batch, p.heads, cells[2]}), kCellSide, 0,
                              arguments);
}

}  // namespace fastattn::gpu
