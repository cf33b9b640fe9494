// A sum over a block's threads, in a fixed order.
#pragma once

#include "gpu/table.h"

namespace shim::gpu {

// Every thread must call this. Thread 0 gets the sum.
__device__ __forceinline__ float block_sum(float x) {
  __shared__ float warps[kThreads / 32];
  for (int distance = 16; distance > 0; distance /= 2) x += __shfl_down_sync(~0u, x, distance);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
  __syncthreads();
  if (threadIdx.x == 0)
    for (int warp = 1; warp < kThreads / 32; ++warp) x += warps[warp];
  __syncthreads();  // the next call writes `warps` again
  return x;
}

}  // namespace shim::gpu
