// Reads torch tensors without torch's headers, so that one build serves every version of torch.
#pragma once

#include <pybind11/pybind11.h>

#include "job.h"

namespace shim {

constexpr int kMaxDims = 8;

// A tensor that the kernels can treat as a flat array.
struct Flat {
  void* data;
  int64_t size;
  Dtype dtype;
  int device;  // -1 for the CPU
  int dims;
  int64_t shape[kMaxDims], strides[kMaxDims];

  bool laid_out_like(const Flat& other) const;
};

// Must come first. `exchange_api` is torch's DLPack capsule. With None, tensors are read through their Python
// methods, which is slower, and `current_stream` is called with a device's index. Returns whether the API is used.
bool attach(pybind11::handle exchange_api, pybind11::object current_stream);

// Throws TypeError for what is no tensor.
void check_type(pybind11::handle tensor);

// False for a tensor that is sparse, fake, strided with gaps or overlaps, or of another dtype or device type.
// Throws TypeError for what is no tensor.
bool flatten(pybind11::handle tensor, Flat& flat);

// A contiguous tensor of this dtype and, unless it is -1, this size. Throws ValueError otherwise.
Flat require(pybind11::handle tensor, const char* name, Dtype dtype, int64_t size);

// The same on a given device, as a pointer.
template <class T>
T* pointer(pybind11::handle tensor, const char* name, int64_t size, Place place) {
  const Flat flat = require(tensor, name, std::is_same_v<T, float> ? kFloat32 : kInt32, size);
  if (flat.device != place.device) throw pybind11::value_error(std::string(name) + " must be on the tensors' device");
  return static_cast<T*>(flat.data);
}

// The device with torch's current stream on it.
Place place_of(int device);

}  // namespace shim
