#include "tensor.h"

#include <dlpack.h>

#include <algorithm>
#include <array>
#include <utility>

#include "look_ahead.h"

namespace py = pybind11;

namespace shim {
namespace {

// These references last as long as the process.
const DLPackExchangeAPI* api = nullptr;
PyTypeObject* tensor_class = nullptr;
py::handle no_dispatch, stream_getter, float32, float16, bfloat16, int32;

// Subclasses with their own __torch_dispatch__ (fake tensors, wrappers) have no memory behind their pointer.
bool has_own_memory(PyTypeObject* type) {
  // The latest subclasses that passed. A row mixes several: a master, and the Parameter that it stands for.
  static std::array<PyTypeObject*, 8> accepted{};
  static size_t oldest = 0;
  if (type == tensor_class || std::find(accepted.begin(), accepted.end(), type) != accepted.end()) return true;
  const py::handle subclass(reinterpret_cast<PyObject*>(type));
  if (subclass.attr("__torch_dispatch__").ptr() != no_dispatch.ptr()) return false;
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

// Both readers return false for what has no memory on the CPU or a GPU: sparse, meta, or wrapped by functorch.
bool read_by_dlpack(py::handle tensor, Flat& flat) {
  DLTensor t;
  if (api->dltensor_from_py_object_no_sync(tensor.ptr(), &t) != 0) {
    PyErr_Clear();
    return false;
  }
  const bool on_cpu = t.device.device_type == kDLCPU;
  if ((!on_cpu && t.device.device_type != kDLCUDA) || t.ndim > kMaxDims || (t.ndim && !t.strides)) return false;
  flat.data = t.data ? static_cast<char*>(t.data) + t.byte_offset : nullptr;
  flat.dtype = dtype_of(t.dtype), flat.device = on_cpu ? -1 : t.device.device_id, flat.dims = t.ndim;
  for (int d = 0; d < t.ndim; ++d) flat.shape[d] = t.shape[d], flat.strides[d] = t.strides[d];
  return true;
}

bool read_by_methods(py::handle tensor, Flat& flat) try {
  const auto name = [](const char* text) { return py::handle(PyUnicode_InternFromString(text)); };
  static const py::handle data_ptr = name("data_ptr"), dtype = name("dtype"), is_cpu = name("is_cpu"),
                          is_cuda = name("is_cuda"), get_device = name("get_device"), shape = name("shape"),
                          stride = name("stride");
  const bool on_gpu = tensor.attr(is_cuda).ptr() == Py_True;
  if (!on_gpu && tensor.attr(is_cpu).ptr() != Py_True) return false;
  flat.data = reinterpret_cast<void*>(tensor.attr(data_ptr)().cast<uintptr_t>());
  flat.device = on_gpu ? tensor.attr(get_device)().cast<int>() : -1;
  const py::object type = tensor.attr(dtype);
  flat.dtype = type.is(float32)    ? kFloat32
               : type.is(float16)  ? kFloat16
               : type.is(bfloat16) ? kBfloat16
               : type.is(int32)    ? kInt32
                                   : kAbsent;
  const py::tuple sizes = tensor.attr(shape), strides = tensor.attr(stride)();
  flat.dims = int(sizes.size());
  if (flat.dims > kMaxDims) return false;
  for (int d = 0; d < flat.dims; ++d)
    flat.shape[d] = sizes[d].cast<int64_t>(), flat.strides[d] = strides[d].cast<int64_t>();
  return true;
} catch (const py::error_already_set& error) {
  if (!error.matches(PyExc_RuntimeError)) throw;
  return false;
}

// Null unless the capsule speaks our version of DLPack.
const DLPackExchangeAPI* api_in(py::handle capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  auto* header = static_cast<DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  const auto* found = reinterpret_cast<const DLPackExchangeAPI*>(header);
  return found && found->dltensor_from_py_object_no_sync ? found : nullptr;
}

}  // namespace

bool attach(py::handle exchange_api, py::object current_stream) {
  const py::module_ torch = py::module_::import("torch");
  const auto keep = [](py::object value) { return value.release(); };
  float32 = keep(torch.attr("float32")), float16 = keep(torch.attr("float16"));
  bfloat16 = keep(torch.attr("bfloat16")), int32 = keep(torch.attr("int32"));
  no_dispatch = keep(torch.attr("Tensor").attr("__torch_dispatch__"));
  stream_getter = keep(current_stream);
  tensor_class = reinterpret_cast<PyTypeObject*>(keep(torch.attr("Tensor")).ptr());
  prepare_look_ahead(torch.attr("Tensor"));
  api = api_in(exchange_api);
  return api != nullptr;
}

void check_type(py::handle tensor) {
  if (!tensor_class) throw std::runtime_error("call attach first");
  if (!PyObject_TypeCheck(tensor.ptr(), tensor_class))
    throw py::type_error(std::string("expected a tensor, but got ") + Py_TYPE(tensor.ptr())->tp_name);
}

bool flatten(py::handle tensor, Flat& flat) {
  check_type(tensor);
  if (!has_own_memory(Py_TYPE(tensor.ptr()))) return false;
  if (!(api ? read_by_dlpack(tensor, flat) : read_by_methods(tensor, flat))) return false;
  flat.size = 1;
  for (int d = 0; d < flat.dims; ++d) flat.size *= flat.shape[d];
  if (flat.dtype == kAbsent || !is_dense(flat)) return false;
  const uintptr_t bytes = flat.dtype == kFloat16 || flat.dtype == kBfloat16 ? 2 : 4;
  return !flat.size || (flat.data && !(reinterpret_cast<uintptr_t>(flat.data) & (bytes - 1)));
}

bool Flat::laid_out_like(const Flat& other) const {
  if (dims != other.dims) return false;
  for (int d = 0; d < dims; ++d)
    if (shape[d] != other.shape[d] || (size && shape[d] > 1 && strides[d] != other.strides[d])) return false;
  return true;
}

Flat require(py::handle tensor, const char* name, Dtype dtype, int64_t size) {
  Flat flat;
  if (flatten(tensor, flat) && flat.dtype == dtype && (size < 0 || flat.size == size) &&
      (flat.dims <= 1 || flat.size <= 1))
    return flat;
  throw py::value_error(std::string(name) + " must be a contiguous " + (dtype == kInt32 ? "int32" : "float32") +
                        " vector" + (size < 0 ? "" : " of " + std::to_string(size) + " element(s)"));
}

Place place_of(int device) {
  Place place{device, nullptr};
  if (device < 0) return place;
  if (!api) place.stream = reinterpret_cast<void*>(stream_getter(device).cast<uintptr_t>());
  else if (api->current_work_stream(kDLCUDA, device, &place.stream) != 0) throw py::error_already_set();
  return place;
}

}  // namespace shim
