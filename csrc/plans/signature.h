// A call's signature holds all that validation depends on, so calls that share one share a plan.
//
// It judges no argument: whatever it cannot encode has no signature, and goes to the validator.
#pragma once

#include "common/problem.h"
#include "plans/closures.h"

namespace fastattn::plans {

// `Role` of fastattn/core/plans.py.
struct Role {
  int64_t number;
  int query_axis, key_axis;  // counted back from the end, where -1 is the last. 0 for none
  enum Takes { kNothing, kIndices, kMask, kScoreMod } takes;

  explicit Role(PyObject* tuple)
      : number(read_integer(PyTuple_GET_ITEM(tuple, 0))),
        query_axis(int(read_integer(PyTuple_GET_ITEM(tuple, 1)))),
        key_axis(int(read_integer(PyTuple_GET_ITEM(tuple, 2)))),
        takes(Takes(read_integer(PyTuple_GET_ITEM(tuple, 3)))) {}
};

class Signature : public Encoding {
 public:
  int64_t queries = -1, keys = -1;  // from the first tensor that has such an axis
  py::object reached = py::none();  // the tensors that the score function reaches

  bool add_argument(const Role& role, PyObject* value) {
    add(role.number);
    if (has_tensor_type(value)) return add_tensor(role, value);
    if (value == Py_None) return add(kNone);
    if (role.takes == Role::kIndices && is_sequence(value)) return add_indices(value);
    if (role.takes == Role::kMask && PyObject_HasAttr(value, torch.kv_indices)) {
      return add(kBlockMask);
    }
    if (role.takes == Role::kScoreMod) {
      Closure closure(*this);
      reached = closure.tensors;
      return closure.add_with_settings(value);
    }
    return add_value(value);
  }

  // None if it does not fit.
  py::object finish() {
    if (!add(queries == keys) || queries > kMaxLength || keys > kMaxLength) return py::none();
    return bytes();
  }

 private:
  static constexpr int64_t kFollowsLength = -1;

  // Their values are checked on every call, as those of a tensor are.
  bool add_indices(PyObject* values) {
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(values);
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (int64_t unused; !read_small_integer(PySequence_Fast_GET_ITEM(values, i), unused)) {
        return false;
      }
    }
    return add(kIndices) && add(count);
  }

  bool add_tensor(const Role& role, PyObject* object) {
    dlpack::Tensor tensor;
    if (!read_ordinary(object, tensor) || tensor.rank > 4) return false;
    add(kTensor);
    add(tensor.rank);
    // The strides count only as far as they decide whether a tensor must be converted.
    int64_t flags = read_flag(owned(PyObject_GetAttr(object, torch.requires_grad)));
    bool is_contiguous = true;
    for (int64_t axis = tensor.rank - 1, step = 1; axis >= 0; step *= tensor.shape[axis--]) {
      const int64_t size = tensor.shape[axis], stride = tensor.strides[axis];
      const int from_end = int(axis - tensor.rank);
      int64_t* length = from_end == role.query_axis ? &queries
                        : from_end == role.key_axis ? &keys
                                                    : nullptr;
      if (length && *length < 0) *length = size;
      // Sizes of 0 and 1 have rules of their own.
      add(length && size > 1 && size == *length ? kFollowsLength : size);
      is_contiguous &= size == 1 || stride == step;
      flags = flags << 2 | (size > 1 && stride == 0) << 1 | (from_end == -1 && stride == 1);
    }
    return add(flags << 1 | is_contiguous) && add(tensor.device_type) && add(tensor.device_id) &&
           add(tensor.type_code) && add(tensor.bits) && add(tensor.lanes);
  }
};

}  // namespace fastattn::plans
