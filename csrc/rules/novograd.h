// NovoGrad: Adam with one running norm per tensor in place of a variance per element.
#pragma once

#include "rules/moments.h"

namespace shim {

struct NovoGrad : Rule<kIn, kInOut, kState, kOut | kOptional, kCounter> {
  enum { kGrad, kWeight, kMean, kCopy };
  using Settings = AdamSettings;
  static constexpr int kPerRow = 1;
  Moments m;
  float before, after;  // the norm divides either the gradient or the mean

  NovoGrad(const Settings& s, const RowInfo& row) : m(s, row) {
    const float inverse = 1 / (row.extra[0] * m.unbias_root2 + m.eps);
    before = s.decoupled ? m.factor : m.factor * inverse;
    after = s.decoupled ? m.unbias1 * inverse : m.unbias1;
  }
  void operator()(float* x, Findings&) const {
    x[kMean] = m.beta1 * x[kMean] + m.share * (x[kGrad] * before + m.early_decay * x[kWeight]);
    x[kCopy] = x[kWeight] -= m.lr * (x[kMean] * after + m.late_decay * x[kWeight]);
  }
};

}  // namespace shim
