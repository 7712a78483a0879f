// A score function's instructions. fastattn/core/mods/program.py says what each one does.
#pragma once

#include <cstdint>

namespace fastattn::cpu {

// clang-format off
enum class Operation : int64_t {
  kScore, kDResult, kBatch, kHead, kQuery, kKey, kDistance, kOffset,
  kInteger, kIntegerConstant, kFloat, kFloatConstant,
  kAdd, kSubtract, kMultiply, kAbs, kLess, kLessEqual, kEqual, kWhere, kAnd, kOr, kNot,
  kMinimum, kMaximum, kBitAnd, kBitOr, kBitXor, kShiftLeft, kShiftRight, kFloorDivide, kDivide,
  kFloor, kPower, kExp, kLog, kTanh, kSigmoid, kSqrt, kSin, kCos, kErf,
  kToFloat, kToDouble, kToInteger, kAsDouble, kToFp32, kToBf16, kToFp16, kToInt32,
  kIndex, kLoadFloat, kLoadInteger, kLoadDouble, kDot,
  kResult, kDScore, kAddGradient, kAddDotGradient
};
constexpr char kOperationNames[] =
    "score d_result batch head query key distance offset "
    "integer integer_constant float float_constant "
    "add subtract multiply abs less less_equal equal where and or not "
    "minimum maximum bit_and bit_or bit_xor shift_left shift_right floor_divide divide "
    "floor power exp log tanh sigmoid sqrt sin cos erf "
    "to_float to_double to_integer as_double to_fp32 to_bf16 to_fp16 to_int32 "
    "index load_float load_integer load_double dot "
    "result d_score add_gradient add_dot_gradient";
// clang-format on

enum class Varies : int64_t { kNever = 0, kByQuery = 1, kByKey = 2, kByDistance = 4, kByScore = 7 };

enum class ValueType : int64_t { kFloat, kInteger, kDouble };  // flags are floats

// One encoded instruction. The forward part ends with its kResult. The backward part follows, and
// counts from its own start.
struct Instruction {
  Operation operation;
  ValueType type;  // of its last operand, or with no operand, of its value
  Varies varies;
  int64_t number;       // a float is held as the bits of a double
  int64_t is_decisive;  // if so, it must keep denormals
  int64_t tile;         // which one holds its value, if that varies by score
  int64_t operands[6];
};

}  // namespace fastattn::cpu
