#include "lists.h"

#include <algorithm>

#include "look_ahead.h"

namespace py = pybind11;

namespace shim {
namespace {

// A list read in place, which touches none of its items. Any Python code that runs ends its validity.
struct Items {
  PyObject **begin, **end;

  explicit Items(const py::list& list)
      : begin(PySequence_Fast_ITEMS(list.ptr())), end(begin + PyList_GET_SIZE(list.ptr())) {}
};

}  // namespace

py::list gather(py::object tensors, py::str name) {
  const py::tuple items(tensors);  // a property may change the list
  py::list values;
  for (size_t i = 0; i < items.size(); ++i) {
    look_ahead(items, i);
    values.append(py::getattr(PyTuple_GET_ITEM(items.ptr(), i), name));
  }
  return values;
}

bool same(py::object first, py::object second) {
  const py::list one(first), other(second);  // no copy, if they are lists already
  const Items a(one), b(other);
  return std::equal(a.begin, a.end, b.begin, b.end);
}

size_t count_none(py::object values) {
  const py::list list(values);
  const Items items(list);
  return std::count(items.begin, items.end, Py_None);
}

}  // namespace shim
