// Moves 1 or 4 neighbouring elements between memory and a thread's registers.
//
// The dtype is a run-time value, the same for a whole block: one launch then serves mixed tensors, and the
// kernels are bound by memory, not by these branches. Fetching is apart from decoding so that a thread can have
// all of its loads in flight before it waits for the first.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "job.h"

namespace shim::device {

template <int Width>
__device__ __forceinline__ uint4 fetch(const void* data, Dtype dtype, int index) {
  uint4 raw = {0, 0, 0, 0};
  if (dtype == kFloat32) {
    if (Width == 4) raw = static_cast<const uint4*>(data)[index];
    else raw.x = static_cast<const uint32_t*>(data)[index];
  } else if (dtype != kAbsent) {
    if (Width == 4) {
      const uint2 pair = static_cast<const uint2*>(data)[index];
      raw.x = pair.x, raw.y = pair.y;
    } else {
      raw.x = static_cast<const uint16_t*>(data)[index];
    }
  }
  return raw;
}

__device__ __forceinline__ float decode(const uint4& raw, Dtype dtype, int lane) {
  if (dtype == kFloat32) return __uint_as_float(lane == 0 ? raw.x : lane == 1 ? raw.y : lane == 2 ? raw.z : raw.w);
  const uint16_t bits = (lane < 2 ? raw.x : raw.y) >> lane % 2 * 16;
  return dtype == kFloat16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(uint32_t(bits) << 16);
}

template <int Width>
__device__ __forceinline__ void store(void* data, Dtype dtype, int index, const float (&x)[4]) {
  if (dtype == kFloat32) {
    if (Width == 4) static_cast<float4*>(data)[index] = {x[0], x[1], x[2], x[3]};
    else static_cast<float*>(data)[index] = x[0];
  } else if (dtype != kAbsent) {
    uint32_t bits[4] = {};
#pragma unroll
    for (int lane = 0; lane < Width; ++lane)
      bits[lane] = dtype == kFloat16 ? __half_as_ushort(__float2half_rn(x[lane]))
                                     : __bfloat16_as_ushort(__float2bfloat16_rn(x[lane]));
    if (Width == 4) static_cast<uint2*>(data)[index] = {bits[0] | bits[1] << 16, bits[2] | bits[3] << 16};
    else static_cast<uint16_t*>(data)[index] = uint16_t(bits[0]);
  }
}

}  // namespace shim::device
