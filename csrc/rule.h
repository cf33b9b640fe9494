// An element-wise rule is written once, and walked over the rows by host_walk.h or gpu/walk.cuh.
#pragma once

#include "platform.h"

namespace shim {

constexpr int kMaxColumns = 6;
constexpr int kMaxSettings = 9;
constexpr int kChunk = 8192;  // elements of one tensor that one block of threads works on

enum Dtype : uint8_t { kAbsent, kFloat32, kFloat16, kBfloat16, kInt32 };

// How a rule uses one of its lists of tensors.
enum Access : unsigned {
  kIn = 1,
  kOut = 2,
  kInOut = kIn | kOut,
  kOptional = 4,      // the list, or any tensor in it, may be None
  kFloat32Only = 8,   // lets the compiler drop the other dtypes' code
  kSingle = 16,       // one element, read once for the whole row
  kState = kInOut | kFloat32Only,
  kCounter = kSingle | kFloat32Only,
};

// What all rows share. Any pointer may be null.
struct Shared {
  const int32_t* skip;
  int32_t* flag;
  const float* factor;
  const float* per_row;
  const float* device_settings;  // overrides `settings`, so that a captured graph can follow a schedule
  float* partials;               // one entry per chunk and sum
  float* sums;                   // one entry per row and sum
  float settings[kMaxSettings];
};

// What a rule may know of the row that it is about to work on.
struct RowInfo {
  float factor;        // 1 if none was given
  float counter;       // the row's kCounter tensor, or -1
  const float* extra;  // the row's part of per_row
  unsigned dtypes;     // four bits a column
  Dtype dtype(int column) const { return Dtype(dtypes >> 4 * column & 15); }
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
  static constexpr bool kWidens = false;  // its usual row is half, absent and float32

  static constexpr unsigned access(int column) {
    int i = 0;
    return ((i++ == column ? Columns : 0) | ...);
  }
  bool idle() const { return false; }
};

template <class R>
constexpr int kSettingsOf = sizeof(typename R::Settings) / sizeof(float);

template <class R>
R make_rule(const Shared& shared, void* const* data, unsigned dtypes, int64_t row) {
  RowInfo info{shared.factor ? *shared.factor : 1.0f, -1.0f, shared.per_row + row * R::kPerRow, dtypes};
  constexpr int last = R::kColumns - 1;
  if ((R::access(last) & kSingle) && data[last]) info.counter = *static_cast<const float*>(data[last]);
  float values[kMaxSettings] = {};
  for (int i = 0; i != kSettingsOf<R>; ++i)
    values[i] = shared.device_settings ? shared.device_settings[i] : shared.settings[i];
  return R(bit_cast<typename R::Settings>(values), info);
}

}  // namespace shim
