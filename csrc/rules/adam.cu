// Adam and AdamW. The half copy is written here, while the new weight is still in a register.
#include "moments.cuh"
#include "operation.cuh"

namespace shim {

struct Adam : Rule<kIn, kInOut, kState, kState, kOut | kOptional, kCounter | kOptional> {
  enum { kGrad, kWeight, kMean, kVariance, kCopy };
  using Settings = AdamSettings;
  Moments moments;

  SHIM_BOTH Adam(const Settings& s, const RowInfo& row) : moments(s, row) {}
  SHIM_BOTH void operator()(float* x, Findings&) const {
    moments.advance(x[kGrad], x[kWeight], x[kMean], x[kVariance]);
    x[kCopy] = x[kWeight] -= moments.lr * moments.update(x[kWeight], x[kMean], x[kVariance]);
  }
};

static const bool offered = offer<Adam>("adam");

}  // namespace shim
