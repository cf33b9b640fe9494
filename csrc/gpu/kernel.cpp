// The GIL guards the maps here. If two threads meet a new kernel at once, both load it, and either copy serves.
#include "gpu/kernel.h"

namespace py = pybind11;

namespace shim::gpu {
namespace {

py::handle open_gpu;

template <class Pointer>
void read_address(Pointer& pointer, py::object address) {
  pointer = reinterpret_cast<Pointer>(address.cast<uintptr_t>());
}

struct Gpu {
  py::handle python;  // lasts as long as the process
  void* context;
  bool long_arguments;
  int (*get_context)(void**);
  int (*push_context)(void*);
  int (*pop_context)(void**);
  int (*launch)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared_bytes,
                void* stream, const void** arguments, void** extra);

  explicit Gpu(int device) : python(open_gpu(device).release()) {
    const py::object address_of = python.attr("address_of");
    read_address(context, python.attr("context"));
    read_address(get_context, address_of("cuCtxGetCurrent"));
    read_address(push_context, address_of("cuCtxPushCurrent_v2"));
    read_address(pop_context, address_of("cuCtxPopCurrent_v2"));
    read_address(launch, address_of("cuLaunchKernel"));
    long_arguments = python.attr("long_arguments").cast<bool>();
  }

  void check(int status) const {
    if (status != 0) python.attr("check")(status);
  }
};

const Gpu& gpu_at(int device) {
  static std::map<int, Gpu> opened;
  if (!open_gpu) throw std::runtime_error("call attach_gpus first");
  const auto found = opened.find(device);
  return (found != opened.end() ? found : opened.emplace(device, Gpu(device)).first)->second;
}

}  // namespace

void attach(py::object open) { open_gpu = open.release(); }

std::map<std::string, std::string> sources() {
  return {
#include "sources.inc"
  };
}

bool takes_long_arguments(int device) { return gpu_at(device).long_arguments; }

std::vector<std::string>& Kernel::names() {
  static std::vector<std::string> all;
  return all;
}

Kernel::Kernel(const std::string& name, std::initializer_list<std::string> arguments) : name_("shim::gpu::" + name) {
  for (const std::string& argument : arguments) name_ += (&argument == arguments.begin() ? "<" : ", ") + argument;
  names().push_back(name_ += ">");
}

void Kernel::launch_with(Place place, int blocks, int threads, const void** arguments) {
  const Gpu& gpu = gpu_at(place.device);
  void*& function = functions_[place.device];
  if (!function) read_address(function, gpu.python.attr("load")(name_));

  // Pushing and popping puts back whatever was current, even nothing. cudaSetDevice would make a context on GPU 0.
  void* current;
  gpu.check(gpu.get_context(&current));
  const bool foreign = current != gpu.context;
  if (foreign) gpu.check(gpu.push_context(gpu.context));
  const int status = gpu.launch(function, blocks, 1, 1, threads, 1, 1, 0, place.stream, arguments, nullptr);
  if (foreign) gpu.pop_context(&current);
  gpu.check(status);
}

}  // namespace shim::gpu
