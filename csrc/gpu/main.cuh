// What NVRTC compiles. Every kernel is a template, so that only the one asked for by name is generated.
#include "gpu/walk.cuh"
#include "rules.h"
#include "scalar_tasks.h"

namespace shim::gpu {

template <class Task>
__global__ void run_task(const Task task) {
  task();
}

template <int Threads>
__global__ void clip_factor(Squares squares, float max_norm, float* norm, float* factor) {
  float sum = 0;
  for (int64_t i = threadIdx.x; i < squares.size; i += Threads) sum += square_at(squares, i);
  sum = block_sum(sum);
  if (threadIdx.x == 0) write_clip_factor(sum, max_norm, norm, factor);
}

}  // namespace shim::gpu
