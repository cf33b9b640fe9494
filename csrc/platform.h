// The few things that differ between NVRTC, which has no standard library, and the host's compiler.
#pragma once

#ifdef __CUDACC_RTC__
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uintptr_t = unsigned long long;
#else
#include <cmath>
#include <cstdint>
#include <cstring>
#endif

namespace shim {

template <class To, class From>
To bit_cast(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline bool non_finite(float x) { return !(fabsf(x) <= 3.402823466e38f); }

// A product that is never fused into the next addition, so a clipped gradient is the same whichever kernel scales it.
inline float rounded_product(float a, float b) {
#ifdef __CUDACC_RTC__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// Rounds to the nearest value, and on a tie to the even one.
inline uint16_t to_bfloat16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return x != x ? 0x7fc0 : uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

}  // namespace shim
