// Room to sum the gradient of q, k or v in `Real` and in whole vectors.
#pragma once

#include "cpu/backward/schedule.h"

namespace fastattn::cpu::FASTATTN_UNIT {

class Accumulator {
 public:
  enum Placement {
    kInPlace,    // the gradient itself
    kPerThread,  // one head for each thread, which writes it out when it is done
    kWhole,      // copies of the whole gradient, which `combine` adds up
  };

  const Placement placement;

  // `rows` is the length of a thread's head.
  Accumulator(const View& gradient, Placement wanted, int copies, int rows)
      : placement(gradient ? wanted : kInPlace),
        gradient_(gradient),
        view_(gradient),
        copies_(placement == kInPlace ? 1 : copies),
        copy_size_(placement == kInPlace ? 0 : lay_out(rows)),
        memory_(copies_ * copy_size_) {}

  // The buffer to which this part of the work, on this thread, adds.
  View view(int part, int thread) const {
    View copy = view_;
    if (placement != kInPlace) {
      copy.data = memory_.data() + (placement == kPerThread ? thread : part % copies_) * copy_size_;
    }
    return copy;
  }

  // One head's rows in that buffer, or null where the gradient is not wanted.
  Lines<Real> head(int part, int thread, int b, int h, int first_row) const {
    if (!gradient_) return {nullptr, 0};
    return {view(part, thread).at<Real>(b, h, placement == kPerThread ? 0 : first_row),
            view_.stride[2]};
  }

  // Writes the gradient of the schedule's sequences. `rows_of_sequence(b)` gives their rows.
  template <class F>
  void combine(int threads, const Schedule& schedule, F rows_of_sequence) const {
    if (placement != kWhole) return;
    const int64_t heads = view_.size[1], pitch = view_.stride[2], slices = schedule.parts;
    parallel_for(threads, schedule.member_count * heads * slices, [&](int64_t job, int) {
      const int b = schedule.members[job / slices / heads], h = int(job / slices % heads);
      const Range rows = rows_of_sequence(b);
      const auto edge = [&](int64_t slice) {
        return rows.begin + int(length(rows) * slice / slices);
      };
      const int end = edge(job % slices + 1);
      for (int first = edge(job % slices); first < end; first += kQueryTile) {
        const Range range{first, lesser(first + kQueryTile, end)};
        const Matrix total = rows_of(view(0, 0), b, h, 0, range);
        for (int copy = 1; copy < copies_; ++copy) {
          add_to_matrix(total, view(copy, 0).at<Real>(b, h, first), pitch);
        }
        store_matrix(rows_of(gradient_, b, h, 0, range), view(0, 0).at<Real>(b, h, first), pitch);
      }
    });
  }

 private:
  int64_t lay_out(int rows) {
    if (placement == kPerThread) {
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
