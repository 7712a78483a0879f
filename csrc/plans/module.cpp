// fastattn._plans: finds a call's cached plan and runs it. fastattn/core/plans.py is its caller.
#include "plans/fingerprint.h"
#include "plans/signature.h"
#include "plans/snapshots.h"

namespace fastattn::plans {
namespace {

// The tuples of functions that `configure` is given. They are never released.
PyObject *tracers, *observers, *settings;

PyObject* item(py::handle tuple, Py_ssize_t index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }
Py_ssize_t size(py::handle tuple) { return PyTuple_GET_SIZE(tuple.ptr()); }

bool any_holds(PyObject* questions) {
  for (Py_ssize_t i = 0; i < size(questions); ++i) {
    if (read_flag(owned(PyObject_CallNoArgs(item(questions, i))))) return true;
  }
  return false;
}

// (roles by position, roles by keyword, positional arguments, keyword arguments)
class Arguments {
 public:
  Signature signature;
  py::object key = py::none();

  explicit Arguments(const py::handle* call) {
    const py::handle by_position = call[0], by_keyword = call[1];
    const py::handle positional = call[2], keywords = call[3];
    if (!PyTuple_Check(positional.ptr()) || !PyDict_Check(keywords.ptr())) {
      throw py::type_error("the arguments must be a tuple and a dict");
    }
    if (any_holds(tracers) || any_holds(observers) || size(positional) > size(by_position)) return;
    for (Py_ssize_t i = 0; i < size(positional); ++i) {
      if (!add(item(by_position, i), item(positional, i))) return;
    }
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(keywords.ptr(), &at, &name, &value);) {
      if (!add(PyDict_GetItem(by_keyword.ptr(), name), value)) return;
    }
    for (Py_ssize_t i = 0; i < size(settings); ++i) {
      if (!signature.add_value(owned(PyObject_CallNoArgs(item(settings, i))).ptr())) return;
    }
    key = signature.finish();
  }

  // `plan` is a `Plan` of fastattn/core/plans.py.
  py::object bind(py::handle plan) const {
    const py::handle constants = item(plan, 0), sources = item(plan, 1);
    PyTypeObject* const type = Py_TYPE(constants.ptr());
    const py::object record = owned(type->tp_alloc(type, size(constants)));
    const auto set = [&](py::handle field, py::object value) {
      PyObject*& place =
          reinterpret_cast<PyTupleObject*>(record.ptr())->ob_item[read_integer(field)];
      Py_SETREF(place, value.release().ptr());
    };
    for (Py_ssize_t i = 0; i < size(constants); ++i) {
      PyTuple_SET_ITEM(record.ptr(), i, Py_NewRef(item(constants, i)));
    }
    for (Py_ssize_t i = 0; i < size(sources); ++i) {
      PyObject* const source = item(sources, i);
      PyObject *const convert = item(source, 2),
                      *pair[2] = {values_[read_integer(item(source, 1))], item(record, 0)};
      set(item(source, 0), convert == Py_None
                               ? py::reinterpret_borrow<py::object>(pair[0])
                               : owned(PyObject_Vectorcall(convert, pair, 2, nullptr)));
    }
    if (item(plan, 2) != Py_None) set(item(plan, 2), py::int_(signature.queries));
    if (item(plan, 3) != Py_None) set(item(plan, 3), py::int_(signature.keys));
    const py::handle binders = item(plan, 5);
    for (Py_ssize_t i = 0; i < size(binders); ++i) {
      PyObject *const binder = item(binders, i), *const fields = item(binder, 0);
      PyObject* const given[] = {record.ptr(), values_[read_integer(item(binder, 1))],
                                 signature.reached.ptr()};
      const py::tuple found = owned(PyObject_Vectorcall(item(binder, 2), given, 3, nullptr));
      for (Py_ssize_t n = 0; n < size(fields); ++n) set(item(fields, n), found[n]);
    }
    return record;
  }

 private:
  bool add(PyObject* role, PyObject* value) {
    if (!role || count_ == std::size(values_)) return false;
    values_[count_++] = value;
    return signature.add_argument(Role(role), value);
  }

  PyObject* values_[64];
  size_t count_ = 0;
};

py::object signature(const py::handle* call) { return Arguments(call).key; }

// Takes the plans by signature after the call. Gives None if the call has no plan yet.
py::object run(const py::handle* call) {
  const Arguments arguments(call);
  // Owned, since another thread may empty the cache meanwhile.
  const auto plan =
      py::reinterpret_borrow<py::object>(PyDict_GetItem(call[4].ptr(), arguments.key.ptr()));
  if (!plan) return py::none();
  return owned(PyObject_CallOneArg(item(plan, 4), arguments.bind(plan).ptr()));
}

// Takes a tuple of tensors and Nones.
py::object hold_their_values(const py::handle* arguments) {
  if (!PyTuple_Check(arguments[0].ptr())) throw py::type_error("expected a tuple");
  for (Py_ssize_t i = 0; i < size(arguments[0]); ++i) {
    const py::handle value = item(arguments[0], i);
    if (dlpack::Tensor tensor; !value.is_none() && !read_ordinary(value, tensor)) {
      return py::bool_(false);
    }
  }
  return py::bool_(true);
}

py::object is_plain_eager(const py::handle* arguments) {
  return any_holds(tracers) ? py::bool_(false) : hold_their_values(arguments);
}

py::object lacks_storage(const py::handle* arguments) {
  dlpack::Tensor tensor;
  return py::bool_(read_strided(arguments[0], tensor) && exceeds_storage(arguments[0], tensor));
}

// A key that is equal where two values do the same, and the tensors that it reaches. Or None.
py::object describe(const py::handle* arguments) {
  Encoding encoding;
  Closure closure(encoding);
  const py::object key =
      closure.add_with_settings(arguments[0].ptr()) ? encoding.bytes() : py::none();
  return key.is_none() ? key : py::make_tuple(key, closure.tensors);
}

py::object configure_closures(const py::handle* arguments) {
  closure_rules.names_in = arguments[0].inc_ref().ptr();
  closure_rules.stateless_names = arguments[1].inc_ref().ptr();
  for (const py::handle value : arguments[2]) closure_rules.stateless.insert(value.inc_ref().ptr());
  return py::none();
}

py::object configure(const py::handle* arguments) {
  int i = 0;
  for (PyObject** functions : {&tracers, &observers, &settings}) {
    *functions = owned(PySequence_Tuple(arguments[i++].ptr())).release().ptr();
  }
  return py::none();
}

}  // namespace

PYBIND11_MODULE(_plans, module) {
  load_torch();
  tracers = observers = settings = PyTuple_New(0);
  define_fast<configure, 3>(module, "configure");
  define_fast<configure_closures, 3>(module, "configure_closures");
  define_fast<describe, 1>(module, "describe");
  define_fast<snapshot, 1>(module, "snapshot");
  define_fast<match_snapshot, 2>(module, "match_snapshot");
  define_fast<signature, 4>(module, "signature");
  define_fast<run, 5>(module, "run");
  define_fast<hold_their_values, 1>(module, "hold_their_values");
  define_fast<is_plain_eager, 1>(module, "is_plain_eager");
  define_fast<lacks_storage, 1>(module, "lacks_storage");
  define_fast<fingerprint, 3>(module, "fingerprint");
  define_fast<stamp, 1>(module, "stamp");
  define_fast<has_fingerprint, 2>(module, "has_fingerprint");
}

}  // namespace fastattn::plans
