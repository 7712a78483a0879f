// Interprets a score function over a tile, one instruction at a time.
#pragma once

#include "cpu/tiles/captured_rows.h"
#include "cpu/tiles/score_values.h"
#include "cpu/vectors/logarithm.h"

namespace fastattn::cpu::FASTATTN_UNIT {

class Interpreter : ScoreValues {
 public:
  // `faults`, if given, is room for a flag for each score.
  Interpreter(const Batch& batch, const ScoreTile& tile, const Real* products, uint8_t* faults)
      : ScoreValues(tile),
        p_(batch.p),
        offset_(batch[tile.b].offset),
        products_(products),
        faults_(faults) {}

  // Runs one part of a program. Its result, or its d_score, replaces the tile's values.
  void run(const Instruction* code, int count, double* table_gradient) {
    reserve(count);
    for (int place = 0; place < count; ++place) {
      begin(code, place);
      const bool was_flushing = now_->is_decisive && flush_denormals(false);
      execute(table_gradient);
      if (was_flushing) flush_denormals(true);
    }
  }

  bool has_faults() const { return has_faults_; }

 private:
  static constexpr int kLongestLine = 2 * kKeyTile;
  static constexpr size_t kCachedTableBytes = 32 * 1024;

  static Integer to_integer(double x) {
    return -0x1p63 <= x && x < 0x1p63 ? Integer(x) : INT64_MIN;
  }

  void execute(double* table_gradient) {
    using O = Operation;
    const Integer number = now_->number;
    const auto positions = [&](Range range) {
      generate<Integer>([=](int i) { return lesser(range.begin + i, range.end - 1); });
    };
    const auto real = [&](Integer bits) {
      generate<Real>([=](int) { return Real(bit_cast<double>(bits)); });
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
      case O::kOffset:
        return generate<Integer>([&](int) { return offset_; });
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
      case O::kDot:
        return dot();
      case O::kAddDotGradient:
        return add_dot_gradient(table_gradient);
      default:
        if (now_->type == ValueType::kDouble) return execute_on_doubles();
        return now_->type == ValueType::kInteger ? execute_on_integers() : execute_on_floats();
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
    const auto scalar = [&](Real (*f)(Real, Real)) { one_by_one<Real, Real>(f); };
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
        return on_floats<0>([](Vec x) { return abs(x) + zero(); });  // never -0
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
        return on_floats<0>([](Vec x) { return signed_exp(x); });
      case O::kSigmoid:
        return on_floats<0>([](Vec x) { return logistic(x); });
      case O::kErf:
        return on_floats<0>([](Vec x) { return erf(x); });
      case O::kLog:
        return on_floats<0>([](Vec x) { return log(x); });
      case O::kPower:
        if (result_->spread != Spread::kByScore) return one_by_one<Real, Real>(power, 1);
        return by_vector<Real>(power_of_lanes, operand<Real>(0), operand<Real>(1));
      case O::kSqrt:
        return by_element<Real>([](Real x) { return ::sqrt(double(x)); }, operand<Real>(0));
      case O::kSin:
        return scalar([](Real x, Real) { return kIsFloat ? ::sinf(float(x)) : Real(::sin(x)); });
      case O::kCos:
        return scalar([](Real x, Real) { return kIsFloat ? ::cosf(float(x)) : Real(::cos(x)); });
      case O::kFloor:
        return by_element<Real>([](Real x) { return ::floor(double(x)); }, operand<Real>(0));
      case O::kToFp32:
        // Vectorising it, GCC 12 drops a conversion there and back.
        return scalar([](Real x, Real) { return Real(float(x)); });
      case O::kToBf16:
        return by_element<Real>([](Real x) { return round_to_bf16(float(x)); }, operand<Real>(0));
      case O::kToFp16:
        return by_element<Real>([](Real x) { return round_to_fp16(float(x)); }, operand<Real>(0));
      case O::kToDouble:
        return by_element<double>([](Real x) { return x; }, operand<Real>(0));
      default:
        return by_element<Integer>([](Real x) { return to_integer(x); }, operand<Real>(0));
    }
  }

  FASTATTN_NOINLINE void execute_on_doubles() {
    using O = Operation;
    using D = double;
    const auto flag = [&](Real (*f)(D, D)) { one_by_one<Real, D>(f, 1); };
    switch (now_->operation) {
      case O::kAdd:
        return on_doubles<D, 0, 1>([](D a, D b) { return a + b; });
      case O::kSubtract:
        return on_doubles<D, 0, 1>([](D a, D b) { return a - b; });
      case O::kMultiply:
        return on_doubles<D, 0, 1>([](D a, D b) { return a * b; });
      case O::kDivide:
        return on_doubles<D, 0, 1>([](D a, D b) { return a / b; });
      case O::kAbs:
        return on_doubles<D, 0>([](D x) { return ::fabs(x); });
      case O::kFloor:
        return one_by_one<D, D, D>([](D x, D) { return ::floor(x); });
      case O::kLess:
        return flag([](D a, D b) { return Real(a < b); });
      case O::kLessEqual:
        return flag([](D a, D b) { return Real(a <= b); });
      case O::kEqual:
        return flag([](D a, D b) { return Real(a == b); });
      case O::kWhere:
        return by_element<D>([](Real c, D a, D b) { return c != 0 ? a : b; }, operand<Real>(0),
                             operand<D>(1), operand<D>(2));
      case O::kToFloat:
        return on_doubles<Real, 0>([](D x) { return x; });
      default:
        return one_by_one<Integer, D, D>([](D x, D) { return to_integer(x); });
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
      case O::kBitAnd:
        return on_integers<I, 0, 1>([](U a, U b) { return a & b; });
      case O::kBitOr:
        return on_integers<I, 0, 1>([](U a, U b) { return a | b; });
      case O::kBitXor:
        return on_integers<I, 0, 1>([](U a, U b) { return a ^ b; });
      case O::kShiftLeft:
        return on_integers<I, 0, 1>([](U x, U count) { return count < 64 ? x << count : 0; });
      case O::kShiftRight:
        return on_integers<I, 0, 1>([](I x, U count) { return x >> lesser<U>(count, 63); });
      case O::kPower:
        return one_by_one<I, I>(integer_power, 1);
      case O::kToInt32:
        return on_integers<I, 0>([](U x) { return int32_t(uint32_t(x)); });
      case O::kToDouble:
        return one_by_one<double, I, I>([](I x, I) { return double(x); });
      case O::kAsDouble:
        return one_by_one<double, I, I>([](I x, I) { return bit_cast<double>(x); });
      case O::kLoadDouble:
        return look_up<double, double>(p_.score_integers, 1);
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
  void look_up(const View& view, int number = 0) {
    const Stored* table = static_cast<const Stored*>(view.data);
    const Lines<const Integer> addresses = operand<Integer>(number);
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

  // The captured rows whose address and stride are operands `first` and the next. There is one for
  // each line or lane if they vary so.
  CapturedRows rows(int first) const {
    const Value& address = values_[now_->operands[first]];
    return {p_.score_floats, static_cast<const Integer*>(address.data),
            address.spread == Spread::kByLine ? lines_ : tile_.lanes(),
            Unsigned(integer_at(first + 1, 0, 0)), int(integer_at(4, 0, 0))};
  }

  bool are_crossed(int by_line, int by_lane) const {
    return spread_of_operand(by_line) == Spread::kByLine &&
           spread_of_operand(by_lane) == Spread::kByLane;
  }

  FASTATTN_NOINLINE void dot() {
    const CapturedRows a = rows(0), b = rows(2);
    if (are_crossed(0, 2)) return dot_rows(a, b, {new_result<Real>(), pitch_});
    if (are_crossed(2, 0)) return dot_rows(b, a, {new_result<Real>(), pitch_});
    const Real* table = static_cast<const Real*>(p_.score_floats.data);
    const Lines<const Integer> x = operand<Integer>(0), y = operand<Integer>(2);
    Real* result = new_result<Real>();
    for (int line = 0; line < result_lines(); ++line, result += pitch_) {
      for (int lane = 0; lane < result_lanes(); ++lane) {
        const Integer from_a = x.from(line).data[lane], from_b = y.from(line).data[lane];
        Real sum = 0;
        for (int n = 0; n < a.length; ++n) {
          sum += table[a.address(from_a, n)] * table[b.address(from_b, n)];
        }
        result[lane] = sum;
      }
    }
  }

  FASTATTN_NOINLINE void add_dot_gradient(double* sums) {
    const CapturedRows own = rows(0), other = rows(2);
    const Real* terms = operand<Real>(5).data;
    if (are_crossed(0, 2)) return add_row_gradients(sums, own, other, {terms, pitch_, 1});
    if (are_crossed(2, 0)) return add_row_gradients(sums, own, other, {terms, 1, pitch_});
    const Real* table = static_cast<const Real*>(p_.score_floats.data);
    for (int line = 0; line < lines_; ++line) {
      for (int lane = 0; lane < tile_.lanes(); ++lane) {
        const Integer to = integer_at(0, line, lane), from = integer_at(2, line, lane);
        for (int n = 0; n < own.length; ++n) {
          sums[own.address(to, n)] += terms[line * pitch_ + lane] * table[other.address(from, n)];
        }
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
    for (int line = 0; line < lines_; ++line) {
      for (int lane = 0; lane < tile_.lanes(); ++lane) {
        faults_[line * pitch_ + lane] |=
            is_fault(integer_at(kFirst, line, lane), integer_at(kSecond, line, lane));
      }
    }
  }

  // Writes the result to the tile, with zeros in the lanes past its end.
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

  // Adds to the table's gradient. The terms of one address are summed first.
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
      for (int lane = 0; lane < tile_.lanes(); ++lane)
        add(place_of(address.spread, 0, lane), partial[lane]);
    }
  }

  const Problem& p_;
  const int offset_;
  const Real* const products_;
  uint8_t* const faults_;
  bool has_faults_ = false;
};

inline int forward_length(const Problem& p) {
  const auto* code = static_cast<const Instruction*>(p.score_program.data);
  int count = 1;
  while (code[count - 1].operation != Operation::kResult) ++count;
  return count;
}

// Applies the score function to a tile, which `products`, if given, takes as it was. Gives the
// flags of the scores that met a fault, in `fault_room`, or null if none did.
FASTATTN_NOINLINE const uint8_t* apply_score_function(const Batch& batch, const ScoreTile& tile,
                                                      Real* products, uint8_t* fault_room) {
  const Problem& p = batch.p;
  if (products) memcpy(products, tile.scores, tile.lines() * tile.pitch() * sizeof(Real));
  Interpreter interpreter(batch, tile, tile.scores, products ? nullptr : fault_room);
  interpreter.run(static_cast<const Instruction*>(p.score_program.data), forward_length(p),
                  nullptr);
  return interpreter.has_faults() ? fault_room : nullptr;
}

// Throws for a fault at a visible score. One at a hidden score changes nothing.
inline void refuse_visible_faults(const ScoreTile& tile, const uint8_t* faults) {
  for (int line = 0; line < tile.lines(); ++line) {
    for (int at = line * tile.pitch(); at < line * tile.pitch() + tile.lanes(); ++at) {
      if (faults[at] && tile.scores[at] != -kInfinity) report_score_fault();
    }
  }
}

// Turns the logits' gradients into the products', and adds to those of `score_floats`.
FASTATTN_NOINLINE void differentiate_score_function(const Batch& batch, const ScoreTile& d_logits,
                                                    const Real* products, double* table_gradient) {
  const Problem& p = batch.p;
  const int first = forward_length(p);
  Interpreter(batch, d_logits, products, nullptr)
      .run(static_cast<const Instruction*>(p.score_program.data) + first,
           int(p.score_program.size[2]) - first, table_gradient);
}

}  // namespace fastattn::cpu::FASTATTN_UNIT
