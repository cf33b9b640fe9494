// After a backward pass none of torch's objects is in the processor's cache, and torch would follow each chain of
// pointers one miss at a time. On 1,400 small tensors, that is a third of the host's time for a step.
#pragma once

#include <pybind11/pybind11.h>

namespace shim {

// Must come first. Finds where a tensor keeps its C++ object, which differs between versions of torch.
void prepare_look_ahead(pybind11::handle tensor_class);

// Whether that was found. Without it, loops are only slower.
bool looks_ahead();

// For a loop over a tuple that has reached `index`: starts loading what torch will read of the next few tensors.
void look_ahead(pybind11::handle tuple, size_t index);

}  // namespace shim
