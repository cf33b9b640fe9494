// The few things that differ between nvcc and a host compiler.
#pragma once

#include <cmath>
#include <cstring>
#include <stdexcept>

#include "job.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>
#define SHIM_BOTH __host__ __device__ __forceinline__
#else
#define SHIM_BOTH inline
#endif

namespace shim {

template <class To, class From>
SHIM_BOTH To bit_cast(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

SHIM_BOTH bool non_finite(float x) { return !(fabsf(x) <= 3.402823466e38f); }

// A product that is never fused into the next addition, so a clipped gradient is the same whichever kernel scales it.
SHIM_BOTH float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

#ifdef __CUDACC__
inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// Makes the tensors' device current for a launch, which DLPack leaves to us.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&before_));
    if (before_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (before_ != device_) cudaSetDevice(before_);
  }
  DeviceGuard(const DeviceGuard&) = delete;

 private:
  int device_, before_;
};
#else
[[noreturn]] inline void no_cuda() {
  throw std::runtime_error("this extension was built without CUDA: reinstall shim with nvcc on PATH");
}
#endif

}  // namespace shim
