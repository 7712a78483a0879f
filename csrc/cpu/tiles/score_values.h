// The values of a score function's instructions over one tile, and the loops that compute them.
//
// A value is computed once for all the scores that share it: once a tile, a line, a lane or a
// diagonal. So most index arithmetic costs next to nothing, and ALiBi is one addition a score.
#pragma once

#include "cpu/matrices/product.h"
#include "cpu/program.h"
#include "cpu/tiles/score_tile.h"

namespace fastattn::cpu::FASTATTN_UNIT {

class ScoreValues {
 protected:
  explicit ScoreValues(const ScoreTile& tile)
      : tile_(tile),
        lines_(tile.lines()),
        width_(whole_vectors(tile.lanes())),
        pitch_(tile.pitch()) {}

  void reserve(int instructions) {
    values_ = scratch<Value>(instructions);
    singles_ = scratch<Integer>(instructions * kLanes);
    fill<void*>(tiles_ = scratch<void*>(instructions), instructions, nullptr);
  }

  // From here on, "the result" and "an operand" are those of this instruction.
  void begin(const Instruction* code, int place) {
    now_ = code + place;
    result_ = values_ + place;
    *result_ = {nullptr, spread_of(now_->varies), nullptr};
  }

  using Integer = int64_t;
  using Unsigned = uint64_t;  // whose arithmetic wraps around, as torch's does

  enum class Spread { kOnce, kByLine, kByLane, kByDiagonal, kByScore };

  // Flags are held as the floats 0 and 1.
  struct Value {
    const void* data;
    Spread spread;
    void* widened;  // a single value as a whole line, or one that varies by line as a whole tile
  };

  Spread spread_of(Varies varies) const {
    if (varies == Varies::kNever) return Spread::kOnce;
    if (varies == Varies::kByDistance) return Spread::kByDiagonal;
    if (varies == Varies::kByScore) return Spread::kByScore;
    return (varies == Varies::kByKey) == tile_.keys_on_lanes ? Spread::kByLane : Spread::kByLine;
  }

  // How many lines and lanes the result has.
  int result_lines() const { return result_->spread == Spread::kByScore ? lines_ : 1; }
  int result_lanes() const {
    if (result_->spread == Spread::kOnce) return kLanes;
    if (result_->spread == Spread::kByLine) return whole_vectors(lines_);
    return result_->spread == Spread::kByDiagonal ? whole_vectors(lines_ - 1) + width_ : width_;
  }

  // Where a value holds the element for one score.
  int place_of(Spread spread, int line, int lane) const {
    if (spread == Spread::kByScore) return line * pitch_ + lane;
    if (spread == Spread::kByDiagonal) return lines_ - 1 - line + lane;
    return spread == Spread::kByLine ? line : spread == Spread::kByLane ? lane : 0;
  }

  template <class T>
  T* new_result() {
    void* data = singles_ + (result_ - values_) * kLanes;
    if (result_->spread == Spread::kByScore) {
      void*& tile = tiles_[now_->tile];
      data = tile ? tile : tile = scratch<Integer>(lines_ * pitch_);
    } else if (result_->spread != Spread::kOnce) {
      data = scratch<T>(result_lanes());
    }
    result_->data = data;
    return static_cast<T*>(data);
  }

  // An operand, laid out as the result is.
  template <class T>
  FASTATTN_NOINLINE Lines<const T> operand(int number) const {
    Value& value = values_[now_->operands[number]];
    const T* data = static_cast<const T*>(value.data);
    if (value.spread == Spread::kOnce && result_->spread != Spread::kOnce) {
      const int longest = whole_vectors(lines_) + width_;
      if (!value.widened)
        fill(static_cast<T*>(value.widened = scratch<T>(longest)), longest, *data);
      return {static_cast<const T*>(value.widened), 0};
    }
    if (result_->spread != Spread::kByScore) return {data, 0};
    if (value.spread == Spread::kByDiagonal) return {data + lines_ - 1, -1};
    if (value.spread != Spread::kByLine) {
      return {data, value.spread == Spread::kByScore ? pitch_ : 0};
    }
    if (!value.widened) {
      T* tile = scratch<T>(lines_ * pitch_);
      for (int line = 0; line < lines_; ++line) fill(tile + line * pitch_, width_, data[line]);
      value.widened = tile;
    }
    return {static_cast<const T*>(value.widened), pitch_};
  }

  // Calls f(result, operands...) with the address of each vector.
  template <class Result, class F, class... Operands>
  FASTATTN_INLINE void by_vector(F f, Lines<const Operands>... operands) {
    Result* result = new_result<Result>();
    const int lines = result_lines(), lanes = result_lanes();
    for (int line = 0; line < lines; ++line, result += pitch_) {
      for (int lane = 0; lane < lanes; lane += kLanes) {
        f(result + lane, (operands.data + line * operands.pitch + lane)...);
      }
    }
  }

  // Applies f, which takes and gives a Vec.
  template <int... kOperands, class F>
  FASTATTN_INLINE void on_floats(F f) {
    by_vector<Real>([=](Real* result, auto*... x) { store(result, f(load(x)...)); },
                    operand<Real>(kOperands)...);
  }

  // Applies f to each element, and the compiler vectorises what it can.
  template <class Result, class F, class... Operands>
  FASTATTN_INLINE void by_element(F f, Lines<const Operands>... operands) {
    by_vector<Result>(
        [=](Result* result, auto*... x) {
          Result found[kLanes];
          for (int i = 0; i < kLanes; ++i) found[i] = Result(f(x[i]...));
          memcpy(result, found, sizeof found);
        },
        operands...);
  }

  template <class Result, int... kOperands, class F>
  FASTATTN_INLINE void on_integers(F f) {
    by_element<Result>(f, operand<Integer>(kOperands)...);
  }

  template <class Result, int... kOperands, class F>
  FASTATTN_INLINE void on_doubles(F f) {
    by_element<Result>(f, operand<double>(kOperands)...);
  }

  // Applies a slow f, which for a single value is called only once.
  template <class Result, class First, class Second = First>
  FASTATTN_NOINLINE void one_by_one(Result (*f)(First, Second), int second = 0) {
    const Lines<const First> a = operand<First>(0);
    const Lines<const Second> b = operand<Second>(second);
    Result* result = new_result<Result>();
    if (result_->spread == Spread::kOnce) return fill(result, kLanes, f(*a.data, *b.data));
    const int lines = result_lines(), lanes = result_lanes();
    for (int line = 0; line < lines; ++line, result += pitch_) {
      for (int i = 0; i < lanes; ++i) result[i] = f(a.from(line).data[i], b.from(line).data[i]);
    }
  }

  template <class T, class F>
  void generate(F f) {
    T* result = new_result<T>();
    const int lanes = result_lanes();
    for (int i = 0; i < lanes; ++i) result[i] = f(i);
  }

  Spread spread_of_operand(int number) const { return values_[now_->operands[number]].spread; }

  Integer integer_at(int number, int line, int lane) const {
    const Value& value = values_[now_->operands[number]];
    return static_cast<const Integer*>(value.data)[place_of(value.spread, line, lane)];
  }

  const ScoreTile& tile_;
  const int lines_, width_, pitch_;
  Value *values_ = nullptr, *result_ = nullptr;
  const Instruction* now_ = nullptr;

 private:
  Integer* singles_ = nullptr;  // a vector for each value
  void** tiles_ = nullptr;
  const ScratchScope scope_;
};

}  // namespace fastattn::cpu::FASTATTN_UNIT
