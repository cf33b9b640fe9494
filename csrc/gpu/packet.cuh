// Moves 1 or 4 neighbouring elements between memory and a thread's registers.
//
// The dtype is a run-time value, the same for a whole block: one launch then serves mixed tensors, and the
// kernels are bound by memory, not by these branches. Fetching is apart from decoding so that a thread can have
// all of its loads in flight before it waits for the first.
#pragma once

#include "rule.h"

namespace shim::gpu {

// The conversions are written out, since NVRTC takes longer over cuda_fp16.h than over a whole kernel.
__device__ __forceinline__ float from_float16(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

__device__ __forceinline__ uint16_t narrow(float x, Dtype dtype) {
  uint16_t bits;
  if (dtype == kFloat16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#if __CUDA_ARCH__ >= 800
  else asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
  else bits = to_bfloat16(x);
#endif
  return bits;
}

// A block's threads together ask for these bytes to be brought into the cache.
__device__ __forceinline__ void prefetch(const char* data, int bytes) {
  constexpr int kLine = 128;
  for (int offset = threadIdx.x * kLine; offset < bytes; offset += blockDim.x * kLine)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(data + offset));
}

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
  return dtype == kFloat16 ? from_float16(bits) : __uint_as_float(uint32_t(bits) << 16);
}

template <int Width>
__device__ __forceinline__ void store(void* data, Dtype dtype, int index, const float (&x)[4]) {
  if (dtype == kFloat32) {
    if (Width == 4) static_cast<float4*>(data)[index] = {x[0], x[1], x[2], x[3]};
    else static_cast<float*>(data)[index] = x[0];
  } else if (dtype != kAbsent) {
    uint32_t bits[4] = {};
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) bits[lane] = narrow(x[lane], dtype);
    if (Width == 4) static_cast<uint2*>(data)[index] = {bits[0] | bits[1] << 16, bits[2] | bits[3] << 16};
    else static_cast<uint16_t*>(data)[index] = uint16_t(bits[0]);
  }
}

}  // namespace shim::gpu
