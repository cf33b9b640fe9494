// Reads torch tensors through DLPack's C exchange API, which ties the build to no version of torch.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "job.h"

namespace shim {

// A tensor that the kernels can treat as a flat array. Shape and strides point into the tensor itself.
struct Flat {
  void* data;
  int64_t size;
  Dtype dtype;
  int device;  // -1 for the CPU
  int dims;
  const int64_t *shape, *strides;

  bool laid_out_like(const Flat& other) const;
};

// Finds the exchange API on torch.Tensor. Must come first.
void attach(pybind11::handle tensor_type);

// Throws TypeError for what is no tensor.
void check_type(pybind11::handle tensor);

// For a loop over a tuple that has reached `index`: starts loading what torch will read of the next few tensors.
// After a backward pass none of that is in the cache, and torch would follow each chain of pointers one miss at a time.
void look_ahead(pybind11::handle tuple, size_t index);

// Whether `attach` has found what `look_ahead` needs.
bool looks_ahead();

// Nothing for a tensor that is sparse, fake, strided with gaps or overlaps, or of another dtype or device type.
// Throws TypeError for what is no tensor.
std::optional<Flat> flatten(pybind11::handle tensor);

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
