// An element-wise rule is written once, and walked over the rows by host_walk.h or device_walk.cuh.
#pragma once

#include "platform.cuh"

namespace shim {

// What a rule may know of the row that it is about to work on.
struct RowInfo {
  float factor;        // 1 if none was given
  float counter;       // the row's kCounter tensor, or -1
  const float* extra;  // the row's part of per_row
  unsigned dtypes;     // four bits a column
  SHIM_BOTH Dtype dtype(int column) const { return Dtype(dtypes >> 4 * column & 15); }
};

// What a rule finds on its way.
struct Findings {
  float sum[2] = {0, 0};
  int non_finite = 0;
};

// A rule derives from this and adds a constructor (Settings, RowInfo) and `operator()(float* x, Findings&)`,
// where x holds one element of each column. An absent column reads as 0.
template <unsigned... Columns>
struct Rule {
  struct Settings {};
  static constexpr int kColumns = sizeof...(Columns);
  static constexpr int kSums = 0;
  static constexpr int kPerRow = 0;

  SHIM_BOTH static constexpr unsigned access(int column) {
    int i = 0;
    return ((i++ == column ? Columns : 0) | ...);
  }
  SHIM_BOTH bool idle() const { return false; }
};

inline unsigned pack_dtypes(const Row& row) {
  unsigned packed = 0;
  for (int c = 0; c < kMaxColumns; ++c) packed |= unsigned(row.dtype[c]) << 4 * c;
  return packed;
}

template <class R>
constexpr int kSettingsOf = sizeof(typename R::Settings) / sizeof(float);

template <class R>
SHIM_BOTH R make_rule(const Shared& shared, void* const* data, unsigned dtypes, int64_t row) {
  RowInfo info{shared.factor ? *shared.factor : 1.0f, -1.0f, shared.per_row + row * R::kPerRow, dtypes};
  constexpr int last = R::kColumns - 1;
  if ((R::access(last) & kSingle) && data[last]) info.counter = *static_cast<const float*>(data[last]);
  float values[kMaxSettings] = {};
  for (int i = 0; i != kSettingsOf<R>; ++i)
    values[i] = shared.device_settings ? shared.device_settings[i] : shared.settings[i];
  return R(bit_cast<typename R::Settings>(values), info);
}

}  // namespace shim
