// Runs a rule on the CPU.
#pragma once

#include <algorithm>

#include "job.h"

namespace shim::host {

inline float from_float16(uint16_t h) {
  const uint32_t sign = uint32_t(h & 0x8000) << 16, magnitude = h & 0x7fff;
  const uint32_t bits = magnitude >= 0x7c00 ? 0x7f800000 | magnitude << 13
                        : magnitude < 0x400 ? bit_cast<uint32_t>(float(magnitude) * 0x1p-24f)
                                            : (magnitude << 13) + (112 << 23);
  return bit_cast<float>(sign | bits);
}

// Rounds to the nearest value, and on a tie to the even one.
inline uint16_t to_float16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x), magnitude = bits & 0x7fffffff;
  const uint32_t rounded = magnitude > 0x7f800000    ? 0x7e00
                           : magnitude >= 0x477ff000 ? 0x7c00  // 65520 and up
                           : magnitude < 0x38800000  ? uint32_t(std::nearbyint(std::fabs(x) * 0x1p24f))
                                                     : (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  return uint16_t((bits >> 16 & 0x8000) | rounded);
}

inline void load(const void* data, Dtype dtype, int64_t start, int n, float* to) {
  const auto* narrow = static_cast<const uint16_t*>(data);
  if (dtype == kFloat32) std::copy_n(static_cast<const float*>(data) + start, n, to);
  if (dtype == kFloat16) std::transform(narrow + start, narrow + start + n, to, from_float16);
  if (dtype == kBfloat16) for (int i = 0; i < n; ++i) to[i] = bit_cast<float>(uint32_t(narrow[start + i]) << 16);
  if (dtype == kAbsent) std::fill_n(to, n, 0.0f);
}

inline void store(void* data, Dtype dtype, int64_t start, int n, const float* from) {
  auto* narrow = static_cast<uint16_t*>(data);
  if (dtype == kFloat32) std::copy_n(from, n, static_cast<float*>(data) + start);
  if (dtype == kFloat16) std::transform(from, from + n, narrow + start, to_float16);
  if (dtype == kBfloat16) std::transform(from, from + n, narrow + start, to_bfloat16);
}

// Tiles of float32 keep the dtype switches out of the arithmetic loop, which can then vectorize.
template <class R>
void walk(const Job& job) {
  constexpr int kTile = 128;
  const Shared& shared = job.shared;
  if (shared.skip && *shared.skip) return;
  float tile[R::kColumns][kTile] = {};
  for (size_t r = job.done; r < job.rows.size(); ++r) {
    const Row& row = job.rows[r];
    double sums[2] = {0, 0};
    const R rule = make_rule<R>(shared, row.data, pack_dtypes(row), r);
    for (int64_t start = 0; start < row.size && !rule.idle(); start += kTile) {
      const int n = int(std::min<int64_t>(kTile, row.size - start));
      for (int c = 0; c < R::kColumns; ++c)
        if (R::access(c) & kIn) load(row.data[c], row.dtype[c], start, n, tile[c]);
      Findings found;
      for (int i = 0; i < n; ++i) {
        float x[R::kColumns];
        for (int c = 0; c < R::kColumns; ++c) x[c] = tile[c][i];
        rule(x, found);
        for (int c = 0; c < R::kColumns; ++c) tile[c][i] = x[c];
      }
      for (int c = 0; c < R::kColumns; ++c)
        if (R::access(c) & kOut) store(row.data[c], row.dtype[c], start, n, tile[c]);
      for (int k = 0; k != R::kSums; ++k) sums[k] += found.sum[k];
      if (found.non_finite && shared.flag) *shared.flag = 1;
    }
    if (shared.sums)
      for (int k = 0; k != R::kSums; ++k) shared.sums[r * R::kSums + k] = float(sums[k]);
  }
}

}  // namespace shim::host
