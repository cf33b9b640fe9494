// What happens to gradients between backward and the step.
#pragma once

#include "rule.h"

namespace shim {

// out = grad / scale + earlier. Only this pass's gradient is checked: an earlier overflow has had its effect.
struct Unscale : Rule<kIn, kIn | kOptional, kOut> {
  enum { kGrad, kEarlier, kResult };
  static constexpr int kSums = 1;  // the norm comes free, and spares clipping a pass
  static constexpr bool kWidens = true;
  float inverse;

  Unscale(Settings, const RowInfo& row) : inverse(1 / row.factor) {}
  void operator()(float* x, Findings& found) const {
    const float fresh = x[kGrad] * inverse;
    found.non_finite |= non_finite(fresh);
    x[kResult] = fresh + x[kEarlier];
    found.sum[0] += x[kResult] * x[kResult];
  }
};

struct SquaredNorms : Rule<kIn> {
  static constexpr int kSums = 1;
  float factor;

  SquaredNorms(Settings, const RowInfo& row) : factor(row.factor) {}
  void operator()(float* x, Findings& found) const {
    found.non_finite |= non_finite(x[0]);
    const float scaled = x[0] * factor;
    found.sum[0] += scaled * scaled;
  }
};

struct Multiply : Rule<kInOut> {
  float factor;

  Multiply(Settings, const RowInfo& row) : factor(row.factor) {}
  bool idle() const { return factor == 1; }
  void operator()(float* x, Findings&) const { x[0] *= factor; }
};

}  // namespace shim
