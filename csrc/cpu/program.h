// A score function's instructions. fastattn/core/mods/program.py says what each one does.
#pragma once

#include <cstdint>

namespace fastattn::cpu {

// clang-format off
enum class Operation : int64_t {
  kScore, kDResult, kBatch, kHead, kQuery, kKey, kDistance,
  kInteger, kIntegerConstant, kFloat, kFloatConstant,
  kAdd, kSubtract, kMultiply, kAbs, kLess, kLessEqual, kEqual, kWhere, kAnd, kOr, kNot,
  kMinimum, kMaximum, kFloorDivide, kDivide, kExp, kLog, kTanh, kSigmoid, kSqrt, kSin, kCos, kFloor,
  kToFloat, kToInteger, kIndex, kLoadFloat, kLoadInteger, kResult, kDScore, kAddGradient
};
constexpr char kOperationNames[] =
    "score d_result batch head query key distance "
    "integer integer_constant float float_constant "
    "add subtract multiply abs less less_equal equal where and or not "
    "minimum maximum floor_divide divide exp log tanh sigmoid sqrt sin cos floor "
    "to_float to_integer index load_float load_integer result d_score add_gradient";
// clang-format on

enum class Varies : int64_t { kNever = 0, kByQuery = 1, kByKey = 2, kByDistance = 4, kByScore = 7 };

// The forward part ends with its kResult. The backward part follows, and counts from its own start.
struct Instruction {
  Operation operation;
  int64_t on_integers;  // whether its last operand is one, or with no operand, its value
  Varies varies;
  int64_t number;  // a float is held as the bits of a double
  int64_t operands[4];
};

}  // namespace fastattn::cpu
