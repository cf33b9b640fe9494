// Turns each rule into an operation that Python can call by name.
#include "gpu/launch.h"
#include "host_walk.h"
#include "rules.h"

namespace shim {
namespace {

template <class R>
void run(const Job& job) {
  job.place.device < 0 ? host::walk<R>(job) : gpu::walk<R>(job);
}

template <class R>
Operation offer(const char* name) {
  static_assert(R::kColumns <= kMaxColumns && kSettingsOf<R> <= kMaxSettings && R::kSums <= 2);
  Operation operation{name, {}, kSettingsOf<R>, R::kSums, R::kPerRow, run<R>};
  for (int c = 0; c < R::kColumns; ++c) operation.columns.push_back(R::access(c));
  return operation;
}

}  // namespace

const std::vector<Operation>& operations() {
  static const std::vector<Operation> all{
      offer<Unscale>("unscale"),
      offer<SquaredNorms>("squared_norms"),
      offer<Multiply>("multiply"),
      offer<Copy>("copy"),
      offer<Axpby>("axpby"),
      offer<Count>("count"),
      offer<Sgd>("sgd"),
      offer<Adam>("adam"),
      offer<EarlyAdam>("early_adam"),
      offer<LambMoments>("lamb_moments"),
      offer<LambWeights>("lamb_weights"),
      offer<NovoGrad>("novograd"),
      offer<Adagrad>("adagrad"),
  };
  return all;
}

}  // namespace shim
