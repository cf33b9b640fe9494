// SGD with momentum. The half copy is written here, while the new weight is still in a register.
#pragma once

#include "rule.h"

namespace shim {

struct Sgd : Rule<kIn, kInOut, kState | kOptional, kOut | kOptional, kCounter | kOptional> {
  enum { kGrad, kWeight, kMomentum, kCopy };
  struct Settings {
    float lr, momentum, dampening, decay, nesterov, decay_after_momentum;
  };
  float factor, lr, early_decay, late_decay;
  float keep, share;  // buffer = keep * buffer + share * gradient
  float look_ahead;   // Nesterov's momentum, or 0

  Sgd(const Settings& s, const RowInfo& row) : factor(row.factor), lr(s.lr) {
    early_decay = s.decay_after_momentum ? 0 : s.decay;
    late_decay = s.decay_after_momentum ? s.decay : 0;
    const bool first = row.counter == 1 || row.dtype(kMomentum) == kAbsent;
    keep = first ? 0 : s.momentum;
    share = first ? 1 : 1 - s.dampening;
    look_ahead = s.nesterov && row.dtype(kMomentum) != kAbsent ? s.momentum : 0;
  }
  void operator()(float* x, Findings&) const {
    float g = rounded_product(x[kGrad], factor);
    if (early_decay) g += early_decay * x[kWeight];
    x[kMomentum] = keep * x[kMomentum] + share * g;
    float direction = look_ahead ? g + look_ahead * x[kMomentum] : x[kMomentum];
    if (late_decay) direction += late_decay * x[kWeight];
    x[kCopy] = x[kWeight] -= lr * direction;
  }
};

}  // namespace shim
