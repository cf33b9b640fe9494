// Adam as transformers and the Apex of 2019 had it: the bias correction is in the step size, so eps meets the raw root.
#pragma once

#include "rule.h"

namespace shim {

struct EarlyAdam : Rule<kIn, kInOut, kState, kState, kOut | kOptional, kCounter> {
  enum { kGrad, kWeight, kMean, kVariance, kCopy };
  struct Settings {
    float lr, fade1, fade2, eps, decay, bias_correction, eps_inside_sqrt, decay_after_update, step;  // fade is 1 - beta
  };
  float factor, fade1, fade2, inner_eps, outer_eps, step_size, early_decay, late_decay;

  EarlyAdam(const Settings& s, const RowInfo& row)
      : factor(row.factor), fade1(s.fade1), fade2(s.fade2), inner_eps(s.eps_inside_sqrt ? s.eps : 0),
        outer_eps(s.eps_inside_sqrt ? 0 : s.eps), step_size(s.lr), early_decay(s.decay_after_update ? 0 : s.decay),
        late_decay(s.decay_after_update ? s.lr * s.decay : 0) {
    const float t = row.counter + s.step;
    if (s.bias_correction) step_size *= sqrtf(-expm1f(t * log1pf(-fade2))) / -expm1f(t * log1pf(-fade1));
  }
  void operator()(float* x, Findings&) const {
    const float g = rounded_product(x[kGrad], factor);
    x[kMean] = (1 - fade1) * x[kMean] + fade1 * g;
    x[kVariance] = (1 - fade2) * x[kVariance] + fade2 * g * g;
    const float u = x[kMean] / (sqrtf(x[kVariance] + inner_eps) + outer_eps);
    const float w = x[kWeight] - step_size * (early_decay ? u + early_decay * x[kWeight] : u);
    x[kCopy] = x[kWeight] = late_decay ? w - late_decay * w : w;
  }
};

}  // namespace shim
