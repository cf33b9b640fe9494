// Launches kernels through CUDA's driver. shim/kernels/gpu.py compiles and loads each at its first launch.
#pragma once

#include <pybind11/pybind11.h>

#include <map>

#include "job.h"

namespace shim::gpu {

// Must come first. `open_gpu` is called with a device's index, and returns a shim.kernels.gpu.Gpu.
void attach(pybind11::object open_gpu);

// The text of every file that NVRTC needs, by name. The build puts them here, so they always match the binding.
std::map<std::string, std::string> sources();

// Whether a kernel's arguments may take 32 KB there, and not just 4.
bool takes_long_arguments(int device);

class Kernel {
 public:
  // `name` is a template in gpu/main.cuh, and `arguments` are its template arguments.
  Kernel(const std::string& name, std::initializer_list<std::string> arguments);

  template <class... Arguments>
  void launch(Place place, int blocks, int threads, const Arguments&... arguments) {
    const void* addresses[] = {&arguments...};
    launch_with(place, blocks, threads, addresses);
  }

  // Of all the kernels that the extension can launch, as C++ expressions.
  static std::vector<std::string>& names();

 private:
  void launch_with(Place place, int blocks, int threads, const void** arguments);

  std::string name_;
  std::map<int, void*> functions_;  // by device
};

}  // namespace shim::gpu
