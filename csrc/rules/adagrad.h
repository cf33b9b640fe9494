// Adagrad.
#pragma once

#include "rule.h"

namespace shim {

struct Adagrad : Rule<kIn, kInOut, kState, kOut | kOptional> {
  enum { kGrad, kWeight, kTotal, kCopy };
  struct Settings {
    float lr, eps, decay, decoupled;
  };
  float factor, lr, eps, early_decay, late_decay;

  Adagrad(const Settings& s, const RowInfo& row)
      : factor(row.factor), lr(s.lr), eps(s.eps), early_decay(s.decoupled ? 0 : s.decay),
        late_decay(s.decoupled ? s.decay : 0) {}
  void operator()(float* x, Findings&) const {
    const float g = rounded_product(x[kGrad], factor) + early_decay * x[kWeight];
    x[kTotal] += g * g;
    x[kCopy] = x[kWeight] -= lr * (g / (sqrtf(x[kTotal]) + eps) + late_decay * x[kWeight]);
  }
};

}  // namespace shim
