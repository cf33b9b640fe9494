#include "look_ahead.h"

namespace py = pybind11;

namespace shim {
namespace {

PyTypeObject* probed_class = nullptr;
int impl_word = -1;  // which word after a tensor's Python header points to its TensorImpl

const void* const* impl_at(py::handle tuple, size_t index) {
  if (impl_word < 0 || index >= size_t(PyTuple_GET_SIZE(tuple.ptr()))) return nullptr;
  PyObject* item = PyTuple_GET_ITEM(tuple.ptr(), index);
  if (!PyObject_TypeCheck(item, probed_class)) return nullptr;
  return reinterpret_cast<const void* const* const*>(item + 1)[impl_word];
}

// Only a hint to the processor: no address can fault, or change a result.
inline void prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
  if (address) __builtin_prefetch(address);
#endif
}

}  // namespace

void prepare_look_ahead(py::handle tensor_class) {
  probed_class = reinterpret_cast<PyTypeObject*>(tensor_class.ptr());
  const py::object probe = tensor_class(), address = py::getattr(probe, "_cdata", py::none());
  const auto* words = reinterpret_cast<const uintptr_t*>(probe.ptr() + 1);
  for (int word = 0; word < 2 && py::isinstance<py::int_>(address); ++word)
    if (words[word] == address.cast<uintptr_t>()) impl_word = word;
}

bool looks_ahead() { return impl_word >= 0; }

// Each step of the chain is asked for some tensors before the next one reads it.
void look_ahead(py::handle tuple, size_t index) {
  if (index + 12 < size_t(PyTuple_GET_SIZE(tuple.ptr()))) prefetch(PyTuple_GET_ITEM(tuple.ptr(), index + 12));
  if (const auto* impl = impl_at(tuple, index + 6))
    for (int word = 0; word < 24; word += 7) prefetch(impl + word);
  // After its reference counts, a TensorImpl starts with pointers to the storage, the gradient and the version.
  if (const auto* impl = impl_at(tuple, index + 3))
    for (int word = 2; word < 6; ++word) prefetch(impl[word]);
}

}  // namespace shim
