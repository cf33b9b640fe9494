// Adam and AdamW. The half copy is written here, while the new weight is still in a register.
#pragma once

#include "rules/moments.h"

namespace shim {

struct Adam : Rule<kIn, kInOut, kState, kState, kOut | kOptional, kCounter | kOptional> {
  enum { kGrad, kWeight, kMean, kVariance, kCopy };
  using Settings = AdamSettings;
  Moments moments;

  Adam(const Settings& s, const RowInfo& row) : moments(s, row) {}
  void operator()(float* x, Findings&) const {
    moments.advance(x[kGrad], x[kWeight], x[kMean], x[kVariance]);
    x[kCopy] = x[kWeight] -= moments.lr * moments.update(x[kWeight], x[kMean], x[kVariance]);
  }
};

}  // namespace shim
