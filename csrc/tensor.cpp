#include "tensor.h"

#include <dlpack.h>

#include <algorithm>
#include <array>
#include <utility>

namespace py = pybind11;

namespace shim {
namespace {

const DLPackExchangeAPI* api = nullptr;
PyTypeObject* tensor_class = nullptr;
PyObject* no_dispatch = nullptr;
int impl_word = -1;  // which word after a tensor's Python header points to its TensorImpl

// The place differs between versions of torch, so it is looked for.
int find_impl_word(py::handle probe) {
  const py::object address = py::getattr(probe, "_cdata", py::none());
  const auto* words = reinterpret_cast<const uintptr_t*>(probe.ptr() + 1);
  for (int word = 0; word < 2 && py::isinstance<py::int_>(address); ++word)
    if (words[word] == address.cast<uintptr_t>()) return word;
  return -1;
}

const void* const* impl_at(py::handle tuple, size_t index) {
  if (impl_word < 0 || index >= size_t(PyTuple_GET_SIZE(tuple.ptr()))) return nullptr;
  PyObject* item = PyTuple_GET_ITEM(tuple.ptr(), index);
  if (!PyObject_TypeCheck(item, tensor_class)) return nullptr;
  return reinterpret_cast<const void* const* const*>(item + 1)[impl_word];
}

// Only a hint to the processor: no address can fault, or change a result.
inline void prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
  if (address) __builtin_prefetch(address);
#endif
}

// Subclasses with their own __torch_dispatch__ (fake tensors, wrappers) have no memory behind their pointer.
bool has_own_memory(PyTypeObject* type) {
  // The latest subclasses that passed. A row mixes several: a master, and the Parameter that it stands for.
  static std::array<PyTypeObject*, 8> accepted{};
  static size_t oldest = 0;
  if (type == tensor_class || std::find(accepted.begin(), accepted.end(), type) != accepted.end()) return true;
  const py::handle subclass(reinterpret_cast<PyObject*>(type));
  if (subclass.attr("__torch_dispatch__").ptr() != no_dispatch) return false;
  Py_INCREF(type);  // or another class could take its address
  Py_XDECREF(std::exchange(accepted[oldest++ % accepted.size()], type));
  return true;
}

Dtype dtype_of(DLDataType type) {
  if (type.lanes != 1) return kAbsent;
  if (type.code == kDLFloat) return type.bits == 32 ? kFloat32 : type.bits == 16 ? kFloat16 : kAbsent;
  if (type.code == kDLBfloat && type.bits == 16) return kBfloat16;
  return type.code == kDLInt && type.bits == 32 ? kInt32 : kAbsent;
}

// Whether some order of the dimensions is contiguous.
bool is_dense(const Flat& t) {
  for (int64_t covered = 1; covered < t.size;) {
    int next = t.dims - 1;
    while (next >= 0 && (t.shape[next] == 1 || t.strides[next] != covered)) --next;
    if (next < 0) return false;
    covered *= t.shape[next];
  }
  return true;
}

}  // namespace

void attach(py::handle tensor_type) {
  const auto torch_tensor = py::module_::import("torch").attr("Tensor");
  if (!tensor_type.is(torch_tensor)) throw py::type_error("attach takes torch.Tensor");
  const py::object capsule = py::getattr(tensor_type, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api"))
    throw std::runtime_error("this torch has no DLPack C exchange API");
  auto* header = static_cast<DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  const auto* found = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (!found || !found->dltensor_from_py_object_no_sync)
    throw std::runtime_error("this torch speaks another version of DLPack");
  // These references last as long as the process.
  tensor_class = reinterpret_cast<PyTypeObject*>(tensor_type.inc_ref().ptr());
  no_dispatch = py::object(tensor_type.attr("__torch_dispatch__")).release().ptr();
  impl_word = find_impl_word(tensor_type());
  api = found;
}

bool looks_ahead() { return impl_word >= 0; }

void look_ahead(py::handle tuple, size_t index) {
  if (const auto* impl = impl_at(tuple, index + 4))
    for (int word = 0; word < 24; word += 7) prefetch(impl + word);
  // After its reference counts, a TensorImpl starts with pointers to the storage, the gradient and the version.
  if (const auto* impl = impl_at(tuple, index + 2))
    for (int word = 2; word < 6; ++word) prefetch(impl[word]);
}

void check_type(py::handle tensor) {
  if (!api) throw std::runtime_error("call attach(torch.Tensor) first");
  if (!PyObject_TypeCheck(tensor.ptr(), tensor_class))
    throw py::type_error(std::string("expected a tensor, but got ") + Py_TYPE(tensor.ptr())->tp_name);
}

std::optional<Flat> flatten(py::handle tensor) {
  check_type(tensor);
  if (!has_own_memory(Py_TYPE(tensor.ptr()))) return {};
  DLTensor t;
  if (api->dltensor_from_py_object_no_sync(tensor.ptr(), &t) != 0) {
    PyErr_Clear();  // torch has no pointer for it: sparse, meta, or wrapped by functorch
    return {};
  }
  if (t.device.device_type != kDLCPU && t.device.device_type != kDLCUDA) return {};
  Flat flat{static_cast<char*>(t.data) + t.byte_offset, 1, dtype_of(t.dtype),
            t.device.device_type == kDLCPU ? -1 : t.device.device_id, t.ndim, t.shape, t.strides};
  for (int d = 0; d < t.ndim; ++d) flat.size *= t.shape[d];
  if (flat.dtype == kAbsent || (t.ndim && !t.strides) || !is_dense(flat)) return {};
  const uintptr_t bytes = flat.dtype == kFloat16 || flat.dtype == kBfloat16 ? 2 : 4;
  if (flat.size && (!t.data || reinterpret_cast<uintptr_t>(flat.data) % bytes)) return {};
  return flat;
}

bool Flat::laid_out_like(const Flat& other) const {
  if (dims != other.dims) return false;
  for (int d = 0; d < dims; ++d)
    if (shape[d] != other.shape[d] || (size && shape[d] > 1 && strides[d] != other.strides[d])) return false;
  return true;
}

Flat require(py::handle tensor, const char* name, Dtype dtype, int64_t size) {
  const auto flat = flatten(tensor);
  if (flat && flat->dtype == dtype && (size < 0 || flat->size == size) && (flat->dims <= 1 || flat->size <= 1))
    return *flat;
  throw py::value_error(std::string(name) + " must be a contiguous " + (dtype == kInt32 ? "int32" : "float32") +
                        " vector" + (size < 0 ? "" : " of " + std::to_string(size) + " element(s)"));
}

Place place_of(int device) {
  Place place{device, nullptr};
  if (device >= 0 && api->current_work_stream(kDLCUDA, device, &place.stream) != 0) throw py::error_already_set();
  return place;
}

}  // namespace shim
