// Turns a rule into an operation that Python can call by name.
#pragma once

#include "host_walk.h"
#ifdef __CUDACC__
#include "device_walk.cuh"
#endif

namespace shim {

template <class R>
void run(const Job& job) {
  if (job.place.device < 0) return host::walk<R>(job);
#ifdef __CUDACC__
  device::walk<R>(job);
#else
  no_cuda();
#endif
}

template <class R>
bool offer(const char* name) {
  static_assert(R::kColumns <= kMaxColumns && kSettingsOf<R> <= kMaxSettings && R::kSums <= 2);
  Operation operation{name, {}, kSettingsOf<R>, R::kSums, R::kPerRow, run<R>};
  for (int c = 0; c < R::kColumns; ++c) operation.columns.push_back(R::access(c));
  operations().push_back(operation);
  return true;
}

}  // namespace shim
