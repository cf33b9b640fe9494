// Chores on long Python lists. See shim/kernels/lists.py.
#pragma once

#include <pybind11/pybind11.h>

namespace shim {

pybind11::list gather(pybind11::object tensors, pybind11::str name);
bool same(pybind11::object first, pybind11::object second);
size_t count_none(pybind11::object values);

}  // namespace shim
