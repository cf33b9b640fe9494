// Adam's arithmetic, which LAMB and NovoGrad share.
#pragma once

#include "rule.h"

namespace shim {

struct AdamSettings {
  float lr, fade1, fade2, eps, decay, decoupled, bias_correction, grad_averaging, step;  // fade is 1 - beta
};

struct Moments {
  float factor, lr, eps, early_decay, late_decay, beta1, beta2, share, fade2;
  float unbias1 = 1, unbias_root2 = 1;

  Moments(const AdamSettings& s, const RowInfo& row)
      : factor(row.factor), lr(s.lr), eps(s.eps), early_decay(s.decoupled ? 0 : s.decay),
        late_decay(s.decoupled ? s.decay : 0), beta1(1 - s.fade1), beta2(1 - s.fade2),
        share(s.grad_averaging ? s.fade1 : 1), fade2(s.fade2) {
    if (!s.bias_correction) return;
    // 1 - beta^t, in a form that loses no digits to cancellation.
    const float t = fmaxf(row.counter, 0) + s.step;
    unbias1 = -1 / expm1f(t * log1pf(-s.fade1));
    unbias_root2 = 1 / sqrtf(-expm1f(t * log1pf(-s.fade2)));
  }
  void advance(float grad, float weight, float& mean, float& variance) const {
    float g = rounded_product(grad, factor);
    if (early_decay) g += early_decay * weight;
    mean = beta1 * mean + share * g;
    variance = beta2 * variance + fade2 * g * g;
  }
  float update(float weight, float mean, float variance) const {
    const float u = mean * unbias1 / (sqrtf(variance) * unbias_root2 + eps);
    return late_decay ? u + late_decay * weight : u;
  }
};

}  // namespace shim
