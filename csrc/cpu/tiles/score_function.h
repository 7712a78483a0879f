// Interprets a score function over a tile, one instruction at a time.
//
// A value is computed once for all the scores that share it: once a tile, a line, a lane or a
// diagonal. So most index arithmetic costs next to nothing, and ALiBi is one addition a score.
#pragma once

#include "cpu/program.h"
#include "cpu/tiles/score_tile.h"
#include "cpu/vectors/elementary.h"

namespace fastattn::cpu::FASTATTN_UNIT {

class Interpreter {
 public:
  // `faults`, if given, is room for a flag for each score.
  Interpreter(const Problem& p, const ScoreTile& tile, const Real* products, uint8_t* faults)
      : p_(p),
        tile_(tile),
        lines_(tile.lines()),
        width_(whole_vectors(tile.lanes())),
        pitch_(tile.pitch()),
        products_(products),
        faults_(faults) {}

  // Runs one part of a program. Its result, or its d_score, replaces the tile's values.
  void run(const Instruction* code, int count, double* table_gradient) {
    values_ = scratch<Value>(count);
    for (int place = 0; place < count; ++place) {
      now_ = code + place;
      result_ = values_ + place;
      *result_ = {nullptr, spread_of(now_->varies), nullptr};
      execute(table_gradient);
      if (result_->spread == Spread::kOnce && result_->data) repeat_first_element();
    }
  }

  bool has_faults() const { return has_faults_; }

 private:
  using Integer = int64_t;
  using Unsigned = uint64_t;  // whose arithmetic wraps around, as torch's does

  enum class Spread { kOnce, kByLine, kByLane, kByDiagonal, kByScore };

  // Flags are held as the floats 0 and 1.
  struct Value {
    const void* data;
    Spread spread;
    void* widened;  // one that varies by line, as a whole tile
    bool is_integer = false;
  };

  static constexpr int kLongestLine = 2 * kKeyTile;
  static constexpr size_t kCachedTableBytes = 32 * 1024;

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
    return spread == Spread::kByLine ? line : lane;
  }

  template <class T>
  T* new_result() {
    const bool is_tile = result_->spread == Spread::kByScore;
    T* data = scratch<T>(is_tile ? lines_ * pitch_ : kLongestLine);
    result_->data = data;
    result_->is_integer = T(0.5) == 0;
    return data;
  }

  void repeat_first_element() {
    const auto repeat = [](auto* data) { fill(data, kLongestLine, data[0]); };
    void* data = const_cast<void*>(result_->data);
    result_->is_integer ? repeat(static_cast<Integer*>(data)) : repeat(static_cast<Real*>(data));
  }

  // An operand, laid out as the result is.
  template <class T>
  FASTATTN_NOINLINE Lines<const T> operand(int number) const {
    Value& value = values_[now_->operands[number]];
    const T* data = static_cast<const T*>(value.data);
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

  // f takes and gives a Vec.
  template <int... kOperands, class F>
  FASTATTN_INLINE void on_floats(F f) {
    by_vector<Real>([=](Real* result, auto*... x) { store(result, f(load(x)...)); },
                    operand<Real>(kOperands)...);
  }

  // f takes and gives one element, and the compiler vectorises what it can.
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

  template <class T, class F>
  void generate(F f) {
    T* result = new_result<T>();
    const int lanes = result_lanes();
    for (int i = 0; i < lanes; ++i) result[i] = f(i);
  }

  void execute(double* table_gradient) {
    using O = Operation;
    const Integer number = now_->number;
    const auto positions = [&](Range range) {
      generate<Integer>([=](int i) { return lesser(range.begin + i, range.end - 1); });
    };
    const auto real = [&](Integer bits) {
      double value;
      memcpy(&value, &bits, sizeof value);
      generate<Real>([=](int) { return Real(value); });
    };
    switch (now_->operation) {
      case O::kScore:
        result_->data = products_;
        return;
      case O::kDResult:
        result_->data = tile_.scores;
        return;
      case O::kBatch:
        return generate<Integer>([&](int) { return tile_.b; });
      case O::kHead:
        return generate<Integer>([&](int) { return tile_.h; });
      case O::kQuery:
        return positions(tile_.queries);
      case O::kKey:
        return positions(tile_.keys);
      case O::kDistance:
        return distances();
      case O::kInteger:
        return generate<Integer>([=](int) { return number; });
      case O::kIntegerConstant:
        return generate<Integer>([&](int) { return p_.score_constants[number]; });
      case O::kFloat:
        return real(number);
      case O::kFloatConstant:
        return real(p_.score_constants[number]);
      case O::kResult:
      case O::kDScore:
        return write_out();
      case O::kAddGradient:
        return add_gradient(table_gradient);
      default:
        return now_->on_integers ? execute_on_integers() : execute_on_floats();
    }
  }

  FASTATTN_NOINLINE void execute_on_floats() {
    using O = Operation;
    const auto flag = [](Vec a, Vec b) { return where_less(a, b, splat(1), zero()); };
    // 1 unless either is NaN or a > b.
    const auto at_most = [=](Vec a, Vec b) {
      const auto is_number = [=](Vec x) { return flag(min(splat(0), x), splat(1)); };
      return is_number(a) * is_number(b) * (splat(1) - flag(b, a));
    };
    const auto scalar = [&](Real (*f)(Real)) { by_element<Real>(f, operand<Real>(0)); };
    switch (now_->operation) {
      case O::kAdd:
        return on_floats<0, 1>([](Vec a, Vec b) { return a + b; });
      case O::kSubtract:
        return on_floats<0, 1>([](Vec a, Vec b) { return a - b; });
      case O::kAnd:
      case O::kMultiply:
        return on_floats<0, 1>([](Vec a, Vec b) { return a * b; });
      case O::kDivide:
        return on_floats<0, 1>([](Vec a, Vec b) { return a / b; });
      case O::kAbs:
        return on_floats<0>([](Vec x) { return abs(x); });
      case O::kLess:
        return on_floats<0, 1>(flag);
      case O::kLessEqual:
        return on_floats<0, 1>(at_most);
      case O::kEqual:
        return on_floats<0, 1>([=](Vec a, Vec b) { return at_most(a, b) - flag(a, b); });
      case O::kOr:
        return on_floats<0, 1>([](Vec a, Vec b) { return max(a, b); });
      case O::kNot:
        return on_floats<0>([](Vec x) { return splat(1) - x; });
      case O::kWhere:
        return on_floats<0, 1, 2>([](Vec c, Vec a, Vec b) { return where_less(zero(), c, a, b); });
      case O::kTanh:
        return on_floats<0>([](Vec x) { return tanh(x); });
      case O::kExp:
        return on_floats<0>([](Vec x) {
          const Vec small = exp(zero() - abs(x));
          return where_less(zero(), x, splat(1) / small, small);
        });
      case O::kSigmoid:
        return on_floats<0>([](Vec x) {
          const Vec small = exp(zero() - abs(x));
          return where_less(x, zero(), small, splat(1)) / (splat(1) + small);
        });
      case O::kLog:
        return scalar(logarithm);
      case O::kSqrt:
        return scalar([](Real x) { return Real(::sqrt(double(x))); });
      case O::kSin:
        return scalar([](Real x) { return Real(::sin(double(x))); });
      case O::kCos:
        return scalar([](Real x) { return Real(::cos(double(x))); });
      case O::kFloor:
        return scalar([](Real x) { return Real(::floor(double(x))); });
      default:
        return by_element<Integer>(
            [](Real x) { return -0x1p63 <= x && x < 0x1p63 ? Integer(x) : INT64_MIN; },
            operand<Real>(0));
    }
  }

  FASTATTN_NOINLINE void execute_on_integers() {
    using O = Operation;
    using I = Integer;
    using U = Unsigned;
    switch (now_->operation) {
      case O::kAdd:
        return on_integers<I, 0, 1>([](U a, U b) { return a + b; });
      case O::kSubtract:
        return on_integers<I, 0, 1>([](U a, U b) { return a - b; });
      case O::kMultiply:
        return on_integers<I, 0, 1>([](U a, U b) { return a * b; });
      case O::kAbs:
        return on_integers<I, 0>([](I x) { return x < 0 ? 0 - U(x) : U(x); });
      case O::kMinimum:
        return on_integers<I, 0, 1>([](I a, I b) { return lesser(a, b); });
      case O::kMaximum:
        return on_integers<I, 0, 1>([](I a, I b) { return greater(a, b); });
      case O::kLess:
        return on_integers<Real, 0, 1>([](I a, I b) { return int(a < b); });
      case O::kLessEqual:
        return on_integers<Real, 0, 1>([](I a, I b) { return int(a <= b); });
      case O::kEqual:
        return on_integers<Real, 0, 1>([](I a, I b) { return int(a == b); });
      case O::kToFloat:
        return on_integers<Real, 0>([](I x) { return x; });
      case O::kWhere:
        return by_element<I>([](Real c, I a, I b) { return (a & -I(int(c))) | (b & (int(c) - 1)); },
                             operand<Real>(0), operand<I>(1), operand<I>(2));
      case O::kFloorDivide:
        note_faults<1, 1>([](I divisor, I) { return divisor == 0; });
        return on_integers<I, 0, 1>([](I a, I b) {
          if (b == 0 || b == -1) return b == 0 ? a : I(0 - U(a));
          return a / b - (a % b != 0 && (a < 0) != (b < 0));
        });
      case O::kIndex:
        note_faults<1, 2>([](I index, I size) { return U(index) + U(size) >= 2 * U(size); });
        return on_integers<I, 0, 1, 2, 3>([](U start, I index, U size, U stride) {
          const U wrapped = U(index) + (index < 0 ? size : 0);
          return start + (wrapped < size ? wrapped : 0) * stride;
        });
      case O::kLoadFloat:
        return look_up<Real, Real>(p_.score_floats);
      default:
        if (p_.score_integers.dtype == DType::kUInt8) return look_up<I, uint8_t>(p_.score_integers);
        if (p_.score_integers.dtype == DType::kInt32) return look_up<I, int32_t>(p_.score_integers);
        return look_up<I, I>(p_.score_integers);
    }
  }

  void distances() {
    const int step = tile_.keys_on_lanes ? 1 : -1, corner = tile_.keys.begin - tile_.queries.begin;
    generate<Integer>(
        [&](int i) { return corner + step * (lesser(i - lines_ + 1, tile_.lanes() - 1)); });
  }

  template <class Result, class Stored>
  void look_up(const View& view) {
    const Stored* table = static_cast<const Stored*>(view.data);
    const Lines<const Integer> addresses = operand<Integer>(0);
    const Unsigned last = view.size[3] - 1;
    if (last * sizeof(Stored) < kCachedTableBytes || result_->spread != Spread::kByScore) {
      return by_element<Result>([=](Unsigned at) { return table[lesser(at, last)]; }, addresses);
    }
    // The keys of a tile are its lines, and they are neighbours in most tables. So the lines that
    // share a cache line go together, while the next such group is on its way from memory.
    constexpr int kTogether = 16;
    const auto entry = [=](int line, int lane) {
      return table + lesser<Unsigned>(addresses.data[line * addresses.pitch + lane], last);
    };
    Result* result = new_result<Result>();
    const int lines = lines_, lanes = width_, pitch = pitch_;
    for (int lane = 0; lane < lanes; ++lane) prefetch(entry(0, lane));
    for (int first = 0; first < lines; first += kTogether) {
      const int end = lesser(first + kTogether, lines), ahead = lesser(end + kTogether, lines) - 1;
      for (int lane = 0; lane < lanes; ++lane) {
        prefetch(entry(ahead, lane));
        for (int line = first; line < end; ++line) result[line * pitch + lane] = *entry(line, lane);
      }
    }
  }

  // Flags the scores for which is_fault(two operands) holds.
  template <int kFirst, int kSecond, class F>
  void note_faults(F is_fault) {
    if (!faults_) return;
    const Lines<const Integer> a = operand<Integer>(kFirst), b = operand<Integer>(kSecond);
    const int lines = result_lines(), lanes = result_lanes();
    Unsigned any = 0;
    for (int line = 0; line < lines; ++line) {
      const Integer *x = a.data + line * a.pitch, *y = b.data + line * b.pitch;
      for (int lane = 0; lane < lanes; ++lane) any |= Unsigned(is_fault(x[lane], y[lane]));
    }
    if (!any) return;
    if (!has_faults_) memset(faults_, 0, lines_ * pitch_);
    has_faults_ = true;
    const auto at = [&](int number, int line, int lane) {
      const Value& value = values_[now_->operands[number]];
      return static_cast<const Integer*>(value.data)[place_of(value.spread, line, lane)];
    };
    for (int line = 0; line < lines_; ++line) {
      for (int lane = 0; lane < tile_.lanes(); ++lane) {
        faults_[line * pitch_ + lane] |= is_fault(at(kFirst, line, lane), at(kSecond, line, lane));
      }
    }
  }

  // The lanes past the tile's get zeros, whatever the function made of them.
  void write_out() {
    result_->spread = Spread::kByScore;
    const Lines<const Real> result = operand<Real>(0);
    const int last = width_ - kLanes;
    const Vec valid = splat(Real(tile_.lanes() - last));
    tile_.update([=](Vec, int line, int lane) {
      const Vec x = load(result.data + line * result.pitch + lane);
      return lane < last ? x : where_less(lane_numbers(), valid, x, zero());
    });
  }

  // The terms of one address are summed before they are added to it.
  FASTATTN_NOINLINE void add_gradient(double* sums) {
    const Value& address = values_[now_->operands[0]];
    const Real* terms = operand<Real>(1).data;  // a whole tile, since it comes from d_result
    const Unsigned last = p_.score_floats.size[3] - 1;
    const auto add = [&](int place, Real term) {
      sums[lesser(Unsigned(static_cast<const Integer*>(address.data)[place]), last)] += term;
    };
    Real partial[kLongestLine];
    if (address.spread == Spread::kByScore) {
      for (int lane = 0; lane < tile_.lanes(); ++lane) {
        for (int at = lane; at < lines_ * pitch_; at += pitch_) add(at, terms[at]);
      }
    } else if (address.spread == Spread::kByDiagonal) {
      Diagonals diagonals(tile_, {});
      diagonals.sum(tile_, terms);
      for (int t = 1 - lines_; t < tile_.lanes(); ++t) add(lines_ - 1 + t, diagonals.origin()[t]);
    } else if (address.spread == Spread::kByLine) {
      for (int line = 0; line < lines_; ++line) {
        Vec sum = zero();
        for (int lane = 0; lane < width_; lane += kLanes)
          sum = sum + load(terms + line * pitch_ + lane);
        add(line, sum_of_lanes(sum));
      }
    } else {
      sum_lines(terms, pitch_, lines_, width_, partial);
      for (int lane = 0; lane < tile_.lanes(); ++lane) add(lane, partial[lane]);
    }
  }

  const Problem& p_;
  const ScoreTile& tile_;
  const int lines_, width_, pitch_;
  const Real* const products_;
  uint8_t* const faults_;
  bool has_faults_ = false;
  Value *values_ = nullptr, *result_ = nullptr;
  const Instruction* now_ = nullptr;
  const ScratchScope scope_;
};

inline int forward_length(const Problem& p) {
  const auto* code = static_cast<const Instruction*>(p.score_program.data);
  int count = 1;
  while (code[count - 1].operation != Operation::kResult) ++count;
  return count;
}

// `products`, if given, takes the tile as it was. Gives the flags of the scores that met a fault,
// in `fault_room`, or null if none did.
FASTATTN_NOINLINE const uint8_t* apply_score_function(const Problem& p, const ScoreTile& tile,
                                                      Real* products, uint8_t* fault_room) {
  if (products) memcpy(products, tile.scores, tile.lines() * tile.pitch() * sizeof(Real));
  Interpreter interpreter(p, tile, tile.scores, products ? nullptr : fault_room);
  interpreter.run(static_cast<const Instruction*>(p.score_program.data), forward_length(p),
                  nullptr);
  return interpreter.has_faults() ? fault_room : nullptr;
}

// A fault where the score is hidden changes nothing.
inline void refuse_visible_faults(const ScoreTile& tile, const uint8_t* faults) {
  for (int line = 0; line < tile.lines(); ++line) {
    for (int at = line * tile.pitch(); at < line * tile.pitch() + tile.lanes(); ++at) {
      if (faults[at] && tile.scores[at] != -kInfinity) report_score_fault();
    }
  }
}

// Turns the logits' gradients into the products', and adds to those of `score_floats`.
FASTATTN_NOINLINE void differentiate_score_function(const Problem& p, const ScoreTile& d_logits,
                                                    const Real* products, double* table_gradient) {
  const int first = forward_length(p);
  Interpreter(p, d_logits, products, nullptr)
      .run(static_cast<const Instruction*>(p.score_program.data) + first,
           int(p.score_program.size[2]) - first, table_gradient);
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
