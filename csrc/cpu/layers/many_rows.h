// The sums of a linear layer for many rows, on the micro-kernel of attention.
//
// The rows go on the lanes and the weights are broadcast, so the weights need no packing.
#pragma once

#include "cpu/layers/inputs.h"

namespace fastattn::cpu::FASTATTN_UNIT {

template <Word kWord>
class ManyRows {
 public:
  static constexpr int kMostFeatures = 16 * kBlockRows;

  ManyRows(const LinearCall& call, Range rows, Real* steps)
      : count_(length(rows)),
        width_(columns_of(call.x)),
        words_(width_ / kPerWord),
        panels_(int64_t(ceil_div(count_, kPanel)) * kPanel * words_),
        pitch_(pitch_for(count_)),
        transposed_(scratch(kMostFeatures * pitch_)),
        copy_(scratch(kMostFeatures * kCopyPitch)) {
    fill(ones_, kBlockRows, Real(1));
    const ScratchScope scope;
    const InputRows<kWord> inputs(call);
    const int pitch = pitch_for(width_);
    const Room lines(int64_t(kLanes) * pitch);
    for (int row = 0; row < count_; row += kLanes) {
      const Range some{rows.begin + row, lesser(rows.begin + row + kLanes, rows.end)};
      Matrix words = part_of(call.x, some, {0, width_});
      if (kWord != Word::kFloat || call.norm_before.is_present) {
        inputs.read(some, {lines.data(), pitch}, steps + row);
        words = buffer_matrix(lines.data(), pitch, length(some), words_);
      } else {
        fill(steps + row, length(some), Real(1));
      }
      load_matrix(words.transposed(), panel(row / kPanel, 0) + row % kPanel, kPanel);
    }
  }

  // Fills a line of `sums` for each row.
  void sum(const View& matrix, Range features, Lines<Real> sums) {
    const int blocks = ceil_div(width_, kMostTerms);
    if (blocks == 0) fill(transposed_, length(features) * pitch_, Real(0));
    const auto depth = [&](int i) { return share_of(width_, i, blocks, kCacheLine); };
    const Range later{features.end,
                      int(lesser<int64_t>(features.end + kMostFeatures, matrix.size[2]))};
    for (int i = 0; i < blocks; ++i) {
      const Matrix next = i + 1 < blocks ? part_of(matrix, features, depth(i + 1))
                                         : part_of(matrix, later, depth(0));
      add_block(part_of(matrix, features, depth(i)), next, depth(i).begin / kPerWord);
    }
    load_matrix(buffer_matrix(transposed_, pitch_, length(features), count_).transposed(),
                sums.data, sums.pitch);
  }

 private:
  static constexpr int kPerWord = numbers_in(kWord), kPanel = kBlockVectors * kLanes;
  static constexpr int kCopyPitch = pitch_for(kMostTerms / kPerWord);

  // Each panel has a line of kPanel rows for each word of the depth.
  Real* panel(int index, int word) const {
    return panels_.data() + (int64_t(index) * words_ + word) * kPanel;
  }

  // A strip of the weights stays in the first-level cache while all the rows pass over it.
  void add_block(const Matrix& block, const Matrix& next, int first_word) {
    const int panels = ceil_div(count_, kPanel);
    const bool lies_across = !block.has_dense_lines();
    Lookahead ahead, none;
    // Its features lie side by side, so a strip alone would use a sliver of each cache line.
    if (lies_across) {
      load_matrix(block, copy_, kCopyPitch);
      ahead.add(next.transposed());
    }
    const int bytes = kBlockRows * block.lanes * size_of(block.dtype);
    Product product;
    product.word = kWord;
    product.depth = block.lanes / kPerWord;
    product.overwrite = first_word == 0;
    product.row_scales = ones_;
    for (int feature = 0; feature < block.lines; feature += kBlockRows) {
      const Matrix strip = strip_of(block, feature);
      product.rows = strip.lines;
      if (lies_across) {
        product.left = {copy_ + feature * kCopyPitch, kCopyPitch, 1};
      } else {
        product.left = words_of(strip);
        const bool is_last = feature + kBlockRows >= block.lines;
        ahead.clear();
        ahead.add(is_last ? strip_of(next, 0) : strip_of(block, feature + kBlockRows));
      }
      for (int i = 0; i < panels; ++i) {
        ahead.fetch(ceil_div(bytes, panels));
        product.right = {panel(i, first_word), kPanel};
        product.result = {transposed_ + feature * pitch_ + i * kPanel, pitch_};
        product.columns = lesser(kPanel, count_ - i * kPanel);
        multiply_panels<kWord>(none, product);
      }
    }
  }

  static Matrix strip_of(Matrix block, int feature) {
    block.data = block.at(feature);
    block.lines = lesser(block.lines - feature, kBlockRows);
    return block;
  }

  // fp32 is read where it lies. The others are widened.
  Left words_of(const Matrix& strip) const {
    if constexpr (kWord != Word::kFloat) {
      for (int line = 0; line < strip.lines; ++line) {
        const int8_t* bytes = reinterpret_cast<const int8_t*>(strip.at(line));
        Real* to = copy_ + line * kCopyPitch;
        for (int i = 0, end = strip.lanes / 2; i < end; i += kLanes) {
          store(to + i, load_weights<kWord>(bytes + 2 * i));
        }
      }
    } else if (strip.dtype == kRealDType) {
      return {in_place(strip).data, in_place(strip).pitch, 1};
    } else {
      load_matrix(strip, copy_, kCopyPitch);
    }
    return {copy_, kCopyPitch, 1};
  }

  const int count_, width_, words_;
  const Room panels_;
  const int pitch_;
  Real *transposed_, *copy_;
  Real ones_[kBlockRows];
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
