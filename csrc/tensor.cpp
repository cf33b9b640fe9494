#include "tensor.h"

#include <dlpack.h>

#include <utility>

namespace py = pybind11;

namespace shim {
namespace {

const DLPackExchangeAPI* api = nullptr;
PyTypeObject* tensor_class = nullptr;
PyObject* no_dispatch = nullptr;

// Subclasses with their own __torch_dispatch__ (fake tensors, wrappers) have no memory behind their pointer.
bool has_own_memory(PyTypeObject* type) {
  static PyTypeObject* accepted = nullptr;  // the latest subclass, since a list is mostly of one
  if (type == tensor_class || type == accepted) return true;
  const py::handle subclass(reinterpret_cast<PyObject*>(type));
  if (subclass.attr("__torch_dispatch__").ptr() != no_dispatch) return false;
  Py_INCREF(type);  // or another class could take its address
  Py_XDECREF(std::exchange(accepted, type));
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
  api = found;
}

std::optional<Flat> flatten(py::handle tensor) {
  if (!api) throw std::runtime_error("call attach(torch.Tensor) first");
  PyTypeObject* type = Py_TYPE(tensor.ptr());
  if (!PyType_IsSubtype(type, tensor_class))
    throw py::type_error(std::string("expected a tensor, but got ") + type->tp_name);
  if (!has_own_memory(type)) return {};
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
