// LAMB, in two passes: a tensor's trust ratio needs the norm of its whole update.
// The second pass computes the update again, which needs no scratch memory and leaves the gradients as they are.
#pragma once

#include "rules/moments.h"

namespace shim {

struct LambMoments : Rule<kIn, kIn, kState, kState, kCounter> {
  enum { kGrad, kWeight, kMean, kVariance };
  using Settings = AdamSettings;
  static constexpr int kSums = 2;
  Moments moments;

  LambMoments(const Settings& s, const RowInfo& row) : moments(s, row) {}
  void operator()(float* x, Findings& found) const {
    moments.advance(x[kGrad], x[kWeight], x[kMean], x[kVariance]);
    const float update = moments.update(x[kWeight], x[kMean], x[kVariance]);
    found.sum[0] += x[kWeight] * x[kWeight];
    found.sum[1] += update * update;
  }
};

struct LambWeights : Rule<kInOut, kIn | kFloat32Only, kIn | kFloat32Only, kOut | kOptional, kCounter> {
  enum { kWeight, kMean, kVariance, kCopy };
  using Settings = AdamSettings;
  static constexpr int kPerRow = LambMoments::kSums;
  Moments moments;
  float rate;

  LambWeights(const Settings& s, const RowInfo& row) : moments(s, row) {
    const float weight_norm = sqrtf(row.extra[0]), update_norm = sqrtf(row.extra[1]);
    rate = weight_norm != 0 && update_norm != 0 ? s.lr * (weight_norm / update_norm) : s.lr;
  }
  void operator()(float* x, Findings&) const {
    x[kCopy] = x[kWeight] -= rate * moments.update(x[kWeight], x[kMean], x[kVariance]);
  }
};

}  // namespace shim
