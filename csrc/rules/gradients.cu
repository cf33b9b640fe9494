// What happens to gradients between backward and the step.
#include "operation.cuh"

namespace shim {

// out = grad / scale + earlier. Only this pass's gradient is checked: an earlier overflow has had its effect.
struct Unscale : Rule<kIn, kIn | kOptional, kOut> {
  enum { kGrad, kEarlier, kResult };
  static constexpr int kSums = 1;  // the norm comes free, and spares clipping a pass
  float inverse;

  SHIM_BOTH Unscale(Settings, const RowInfo& row) : inverse(1 / row.factor) {}
  SHIM_BOTH void operator()(float* x, Findings& found) const {
    const float fresh = x[kGrad] * inverse;
    found.non_finite |= non_finite(fresh);
    x[kResult] = fresh + x[kEarlier];
    found.sum[0] += x[kResult] * x[kResult];
  }
};

struct SquaredNorms : Rule<kIn> {
  static constexpr int kSums = 1;

  SHIM_BOTH SquaredNorms(Settings, const RowInfo&) {}
  SHIM_BOTH void operator()(float* x, Findings& found) const {
    found.non_finite |= non_finite(x[0]);
    found.sum[0] += x[0] * x[0];
  }
};

struct Multiply : Rule<kInOut> {
  float factor;

  SHIM_BOTH Multiply(Settings, const RowInfo& row) : factor(row.factor) {}
  SHIM_BOTH bool idle() const { return factor == 1; }
  SHIM_BOTH void operator()(float* x, Findings&) const { x[0] *= factor; }
};

static const bool offered =
    offer<Unscale>("unscale") && offer<SquaredNorms>("squared_norms") && offer<Multiply>("multiply");

}  // namespace shim
