// Copies, linear combinations and step counting.
#pragma once

#include "rule.h"

namespace shim {

struct Copy : Rule<kIn, kOut> {
  Copy(Settings, const RowInfo&) {}
  void operator()(float* x, Findings&) const { x[1] = x[0]; }
};

struct Axpby : Rule<kIn, kIn | kOptional, kOut> {
  enum { kX, kY, kResult };
  struct Settings {
    float a, b, check_x, check_y;
  } s;

  Axpby(const Settings& settings, const RowInfo& row) : s(settings) {
    if (row.dtype(kY) == kAbsent) s.b = 0;
  }
  void operator()(float* x, Findings& found) const {
    found.non_finite |= (s.check_x && non_finite(x[kX])) || (s.check_y && non_finite(x[kY]));
    x[kResult] = s.a * x[kX] + s.b * x[kY];
  }
};

// A launch apart from the update: all of a tensor's blocks must read the same count.
struct Count : Rule<kState> {
  Count(Settings, const RowInfo&) {}
  void operator()(float* x, Findings&) const { x[0] += 1; }
};

}  // namespace shim
