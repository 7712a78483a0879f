// Moves matrices between tensors, of any dtype and strides, and the kernels' own buffers.
//
// A buffer is made of lines, `pitch` apart. The lanes of the vectors run along a line.
#pragma once

#include "cpu/unit.h"

namespace fastattn::cpu::FASTATTN_UNIT {

FASTATTN_INLINE int size_of(DType dtype) {
  constexpr int sizes[] = {4, 2, 2, 8, 1};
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

inline Matrix buffer_matrix(Real* data, int pitch, int lines, int lanes) {
  constexpr int64_t size = sizeof(Real);
  return {reinterpret_cast<char*>(data), kRealDType, lines, lanes, pitch * size, size};
}

// Up to a vector of elements, `step` bytes apart, and then zeros.
template <class T>
FASTATTN_NOINLINE Vec gather(const char* from, int64_t step, int count) {
  T elements[kLanes] = {};
  for (int i = 0; i < lesser(count, kLanes); ++i) memcpy(elements + i, from + i * step, sizeof(T));
  return load(elements);
}

template <class T>
FASTATTN_INLINE Vec load_dense(const char* from, int count) {
  if (count >= kLanes) return load(reinterpret_cast<const T*>(from));
  return gather<T>(from, sizeof(T), count);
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
    if (whole < from.lanes) {
      store(to + whole, gather<T>(from.at(line, whole), sizeof(T), from.lanes - whole));
    }
  }
}

template <class T>
void load_dense_columns(const Matrix from, Real* to, int64_t pitch) {
  for (int lane = 0; lane < from.lanes; lane += kLanes) {
    for (int line = 0; line < from.lines; line += kLanes) {
      const int lines = lesser(from.lines - line, kLanes), lanes = from.lanes - lane;
      const char* corner = from.at(line, lane);
      Real* target = to + line * pitch + lane;
      if (lines == kLanes && lanes >= kLanes) {
        Vec square[kLanes];
        FASTATTN_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          square[i] = load(reinterpret_cast<const T*>(corner + i * from.lane_step));
        }
        transpose(square);
        FASTATTN_UNROLL
        for (int i = 0; i < kLanes; ++i) store(target + i * pitch, square[i]);
      } else {
        Vec square[kLanes];
        for (int i = 0; i < kLanes; ++i) {
          square[i] = i < lanes ? load_dense<T>(corner + i * from.lane_step, lines) : zero();
        }
        transpose(square);
        for (int i = 0; i < lines; ++i) store(target + i * pitch, square[i]);
      }
    }
  }
}

// For a matrix whose lanes are all the same.
template <class T>
void load_repeated(const Matrix from, Real* to, int64_t pitch) {
  Real values[kLanes], tail[kLanes];
  for (int i = 0; i < kLanes; ++i) tail[i] = Real((from.lanes - 1) % kLanes - i);
  const int last = whole_vectors(from.lanes) - kLanes;
  for (int line = 0; line < from.lines; ++line, to += pitch) {
    if (line % kLanes == 0) {
      store(values, gather<T>(from.at(line), from.line_step, from.lines - line));
    }
    const Vec x = splat(values[line % kLanes]);
    for (int lane = 0; lane < last; lane += kLanes) store(to + lane, x);
    store(to + last, where_less(load(tail), zero(), zero(), x));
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

// Fills up the last vector of each line with zeros.
FASTATTN_NOINLINE void load_matrix(const Matrix& from, Real* to, int64_t pitch) {
  if (from.lanes == 0) return;
  if (from.dtype == DType::kBool) return load_elements<Flag>(from, to, pitch);
  with_float_type(from.dtype, [&](auto t) { load_elements<decltype(t)>(from, to, pitch); });
}

// `to` has dense lines, as have all the matrices that the kernels write.
template <class F>
FASTATTN_INLINE void write_each_vector(const Matrix to, F value) {
  with_float_type(to.dtype, [&](auto t) {
    for (int line = 0; line < to.lines; ++line) {
      auto* elements = reinterpret_cast<decltype(t)*>(to.at(line));
      for (int lane = 0; lane < to.lanes; lane += kLanes) {
        store_dense(elements + lane, to.lanes - lane, value(line, lane, elements + lane));
      }
    }
  });
}

// Each line times its factor, if there are factors.
FASTATTN_NOINLINE void store_matrix(const Matrix& to, const Real* from, int64_t pitch,
                                    const Real* factors = nullptr) {
  write_each_vector(to, [=](int line, int lane, const void*) {
    const Vec x = load(from + line * pitch + lane);
    return factors ? x * splat(factors[line]) : x;
  });
}

template <class T>
FASTATTN_INLINE Vec load_first(const T* from, int count) {
  return load_dense<T>(reinterpret_cast<const char*>(from), count);
}

FASTATTN_NOINLINE void add_to_matrix(const Matrix& to, const Real* from, int64_t pitch) {
  write_each_vector(to, [=, lanes = to.lanes](int line, int lane, const auto* old) {
    return load_first(old, lanes - lane) + load(from + line * pitch + lane);
  });
}

FASTATTN_NOINLINE void fill_matrix(const Matrix& to, Real value) {
  write_each_vector(to, [=](int, int, const void*) { return splat(value); });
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
