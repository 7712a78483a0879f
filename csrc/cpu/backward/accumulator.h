// Room to sum the gradient of q, k or v in `Real` and in whole vectors.
#pragma once

#include "cpu/tiles/batch.h"

namespace fastattn::cpu::FASTATTN_UNIT {

class Accumulator {
 public:
  enum Kind {
    kInPlace,    // the gradient itself
    kPerThread,  // one head for each thread, which writes it out when it is done
    kWhole,      // copies of the whole gradient, which `combine` adds up
  };

  const Kind kind;

  // `rows` is the length of a thread's head.
  Accumulator(const View& gradient, Kind wanted, int copies, int rows)
      : kind(gradient ? wanted : kInPlace),
        gradient_(gradient),
        view_(gradient),
        copies_(kind == kInPlace ? 1 : copies),
        copy_size_(kind == kInPlace ? 0 : lay_out(rows)),
        memory_(copies_ * copy_size_) {}

  // What a part of the work, run by a thread, adds to.
  View view(int part, int thread) const {
    View copy = view_;
    if (kind != kInPlace) {
      copy.data = memory_.data() + (kind == kPerThread ? thread : part % copies_) * copy_size_;
    }
    return copy;
  }

  // Null where the gradient is not wanted.
  Lines<Real> head(int part, int thread, int b, int h, int first_row) const {
    if (!gradient_) return {nullptr, 0};
    return {view(part, thread).at<Real>(b, h, kind == kPerThread ? 0 : first_row), view_.stride[2]};
  }

  void poison_gaps(const Batch& batch, const int64_t* cu_seqlens) const {
    if (kind != kWhole) return batch.poison_gaps(gradient_, cu_seqlens);
    for (int copy = 0; copy < copies_; ++copy) batch.poison_gaps(view(copy, 0), cu_seqlens);
  }

  void combine(int threads) const {
    if (kind != kWhole) return;
    const int64_t heads = view_.size[1], rows = view_.size[2], pitch = view_.stride[2];
    const int64_t tiles = ceil_div<int64_t>(rows, kQueryTile);
    parallel_for(threads, view_.size[0] * heads * tiles, [&](int64_t job, int) {
      const int b = int(job / tiles / heads), h = int(job / tiles % heads);
      const int first = int(job % tiles) * kQueryTile;
      const Range range{first, lesser(first + kQueryTile, int(rows))};
      const Matrix total = rows_of(view(0, 0), b, h, 0, range);
      for (int copy = 1; copy < copies_; ++copy) {
        add_to_matrix(total, view(copy, 0).at<Real>(b, h, first), pitch);
      }
      store_matrix(rows_of(gradient_, b, h, 0, range), view(0, 0).at<Real>(b, h, first), pitch);
    });
  }

 private:
  int64_t lay_out(int rows) {
    if (kind == kPerThread) {
      view_.size[0] = view_.size[1] = 1;
      view_.size[2] = greater(rows, 1);
    }
    view_.dtype = kRealDType;
    view_.stride[3] = 1;
    int64_t size = whole_vectors(int(view_.size[3]));
    for (int axis = 2; axis >= 0; --axis) {
      view_.stride[axis] = view_.size[axis] > 1 ? size : 0;
      size *= view_.size[axis];
    }
    return size;
  }

  const View& gradient_;
  View view_;
  const int copies_;
  const int64_t copy_size_;
  const Buffer<Real> memory_;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
