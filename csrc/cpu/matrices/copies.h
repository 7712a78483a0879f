// Moves matrices between tensors, of any dtype and strides, and the kernels' own buffers.
//
// A buffer is made of lines, `pitch` apart. The lanes of the vectors run along a line.
#pragma once

#include "cpu/vectors/target.h"

namespace fastattn::cpu::FASTATTN_UNIT {

FASTATTN_INLINE int size_of(DType dtype) {
  constexpr int sizes[] = {4, 2, 2, 8, 1, 1, 1, 4, 8};
  return sizes[int(dtype)];
}

// Calls f with a value of the dtype's element type.
template <class F>
FASTATTN_INLINE void with_float_type(DType dtype, F f) {
  if (dtype == kRealDType) return f(Real{});
  if (dtype == DType::kFloat16) return f(Half{});
  if (dtype == DType::kBFloat16) return f(BFloat16{});
  f(float{});
}

// The same for a tensor that is only read, which may also be int8 or bool.
template <class F>
FASTATTN_INLINE void with_element_type(DType dtype, F f) {
  if (dtype == DType::kInt8 || dtype == DType::kBool) return f(int8_t{});
  with_float_type(dtype, f);
}

struct Matrix {
  char* data;
  DType dtype;
  int lines, lanes;
  int64_t line_step, lane_step;  // in bytes

  Matrix transposed() const { return {data, dtype, lanes, lines, lane_step, line_step}; }
  char* at(int line, int lane = 0) const { return data + line * line_step + lane * lane_step; }
  bool has_dense_lines() const { return lane_step == size_of(dtype) || lanes == 1; }
};

inline Matrix part_of(const View& view, int64_t b, int h, Range rows, Range columns) {
  const int64_t size = size_of(view.dtype);
  return {static_cast<char*>(view.data) + view.offset(b, h, rows.begin, columns.begin) * size,
          view.dtype,
          length(rows),
          length(columns),
          view.stride[2] * size,
          view.stride[3] * size};
}

// Whole rows, counted from row `start`.
inline Matrix rows_of(const View& view, int64_t b, int h, int start, Range rows) {
  return part_of(view, b, h, {start + rows.begin, start + rows.end}, {0, int(view.size[3])});
}

inline Matrix buffer_matrix(Real* data, int64_t pitch, int lines, int lanes) {
  constexpr int64_t size = sizeof(Real);
  return {reinterpret_cast<char*>(data), kRealDType, lines, lanes, pitch * size, size};
}

// Moves the last vector of `count` elements back, if there is room, so that it is a whole one.
FASTATTN_INLINE int last_overlapping(int first, int count) {
  return greater(lesser(first, count - kLanes), 0);
}

// Up to a vector of elements, `step` bytes apart, and then zeros.
template <class T>
FASTATTN_NOINLINE Vec gather(const char* from, int64_t step, int count) {
  T elements[kLanes] = {};
  for (int i = 0; i < lesser(count, kLanes); ++i) memcpy(elements + i, from + i * step, sizeof(T));
  return load(elements);
}

template <class T>
FASTATTN_INLINE Vec load_dense(const T* from, int count) {
  if (count >= kLanes) return load(from);
  return gather<T>(reinterpret_cast<const char*>(from), sizeof(T), count);
}

template <class T>
FASTATTN_INLINE void store_dense(T* to, int count, Vec x) {
  if (count >= kLanes) return store(to, x);
  T elements[kLanes];
  store(elements, x);
  memcpy(to, elements, count * sizeof(T));
}

template <class T>
void load_dense_lines(const Matrix from, Real* to, int64_t pitch) {
  const int whole = from.lanes / kLanes * kLanes;
  for (int line = 0; line < from.lines; ++line, to += pitch) {
    const T* elements = reinterpret_cast<const T*>(from.at(line));
    for (int lane = 0; lane < whole; lane += kLanes) store(to + lane, load(elements + lane));
    if (whole == from.lanes) continue;
    store(to + whole, whole > 0 ? zero() : gather<T>(from.at(line), sizeof(T), from.lanes));
    // The last elements come with a vector that overlaps the one before.
    if (whole > 0) store(to + from.lanes - kLanes, load(elements + from.lanes - kLanes));
  }
}

template <class T>
void load_dense_columns(const Matrix from, Real* to, int64_t pitch) {
  for (int lane = 0; lane < from.lanes; lane += kLanes) {
    for (int next = 0; next < from.lines; next += kLanes) {
      const int line = last_overlapping(next, from.lines);
      const int lines = lesser(from.lines, kLanes), lanes = from.lanes - lane;
      const char* corner = from.at(line, lane);
      const auto column = [&](int i) {
        return reinterpret_cast<const T*>(corner + i * from.lane_step);
      };
      Real* target = to + line * pitch + lane;
      Vec square[kLanes];
      if (lines == kLanes) {
        FASTATTN_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = i < lanes ? load(column(i)) : zero();
        transpose(square);
        FASTATTN_UNROLL
        for (int i = 0; i < kLanes; ++i) store(target + i * pitch, square[i]);
      } else {
        for (int i = 0; i < lines; ++i) {
          store(target + i * pitch, gather<T>(corner + i * sizeof(T), from.lane_step, lanes));
        }
      }
    }
  }
}

// Loads a matrix in which each line repeats one element.
template <class T>
void load_repeated(const Matrix from, Real* to, int64_t pitch) {
  Real values[kLanes];
  const int last = whole_vectors(from.lanes) - kLanes;
  for (int line = 0; line < from.lines; ++line, to += pitch) {
    if (line % kLanes == 0) {
      store(values, gather<T>(from.at(line), from.line_step, from.lines - line));
    }
    const Vec x = splat(values[line % kLanes]);
    for (int lane = 0; lane < last; lane += kLanes) store(to + lane, x);
    store(to + last, where_less(lane_numbers(), splat(Real(from.lanes - last)), x, zero()));
  }
}

template <class T>
void load_elements(const Matrix& from, Real* to, int64_t pitch) {
  if (from.lane_step == sizeof(T)) return load_dense_lines<T>(from, to, pitch);
  if (from.lane_step == 0) return load_repeated<T>(from, to, pitch);
  if (from.line_step == sizeof(T)) return load_dense_columns<T>(from, to, pitch);
  for (int line = 0; line < from.lines; ++line, to += pitch) {
    for (int lane = 0; lane < from.lanes; lane += kLanes) {
      store(to + lane, gather<T>(from.at(line, lane), from.lane_step, from.lanes - lane));
    }
  }
}

// Copies a matrix to a buffer, and pads the last vector of each line with zeros.
FASTATTN_NOINLINE void load_matrix(const Matrix& from, Real* to, int64_t pitch) {
  if (from.lanes == 0) return;
  with_element_type(from.dtype, [&](auto t) { load_elements<decltype(t)>(from, to, pitch); });
}

// Calls f(its elements, its number) for each line. All that the kernels write has dense lines.
template <class F>
FASTATTN_INLINE void for_each_line(const Matrix to, F f) {
  const auto write = [&](auto t) {
    for (int line = 0; line < to.lines; ++line)
      f(reinterpret_cast<decltype(t)*>(to.at(line)), line);
  };
#ifdef FASTATTN_FP64
  write(Real{});
#else
  with_float_type(to.dtype, write);
#endif
}

// Copies a buffer to a matrix, with each line times its factor, if there are factors.
FASTATTN_NOINLINE void store_matrix(const Matrix& to, const Real* from, int64_t pitch,
                                    const Real* factors = nullptr) {
  for_each_line(to, [=, lanes = to.lanes](auto* elements, int line) {
    const Real* values = from + line * pitch;
    const Vec factor = splat(factors ? factors[line] : 1);
    const int last = greater(lanes - kLanes, 0);
    for (int lane = 0; lane < last; lane += kLanes) {
      store(elements + lane, load(values + lane) * factor);
    }
    store_dense(elements + last, lanes, load(values + last) * factor);
  });
}

FASTATTN_NOINLINE void add_to_matrix(const Matrix& to, const Real* from, int64_t pitch) {
  for_each_line(to, [=, lanes = to.lanes](auto* elements, int line) {
    for (int lane = 0; lane < lanes; lane += kLanes) {
      const Vec old = load_dense(elements + lane, lanes - lane);
      store_dense(elements + lane, lanes - lane, old + load(from + line * pitch + lane));
    }
  });
}

FASTATTN_NOINLINE void fill_matrix(const Matrix& to, Real value) {
  for_each_line(to, [=, lanes = to.lanes](auto* elements, int) {
    for (int lane = 0; lane < lanes; lane += kLanes) {
      store_dense(elements + last_overlapping(lane, lanes), lanes, splat(value));
    }
  });
}

// The largest magnitude in a buffer, or NaN if it holds one that is not finite.
inline Real largest_magnitude(const Real* values, int pitch, int lines, int lanes) {
  Vec largest = zero(), poison = zero();
  for (int line = 0; line < lines; ++line, values += pitch) {
    Vec line_largest = zero(), line_poison = zero();
    for (int lane = 0; lane < lanes; lane += kLanes) {
      const Vec x = load(values + lane);
      line_largest = max(line_largest, abs(x));
      line_poison = line_poison + (x - x);
    }
    largest = max(largest, line_largest);
    poison = poison + line_poison;
  }
  return largest_lane(largest) + sum_of_lanes(poison);
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
