#include "scalars.h"

#include "platform.cuh"
#ifdef __CUDACC__
#include "reduce.cuh"
#endif

namespace shim {

struct ClearFlag {
  int32_t* flag;

  SHIM_BOTH void operator()() const { *flag = 0; }
};

struct UpdateScale {
  ScaleUpdate u;
  bool moves;       // false when the launch only marks one more ledger
  int32_t* ledger;  // may be null

  SHIM_BOTH void operator()() const {
    const bool overflow = u.dynamic && *u.overflow, bad_loss = non_finite(*u.loss);
    if (moves) move(overflow, bad_loss);
    if (overflow && ledger && (!ledger[kPending] || ledger[kLossId] == u.loss_id)) {
      ledger[kPending] = 1;
      ledger[kLossId] = u.loss_id;
      ledger[kScale] = bit_cast<int32_t>(*u.scale);
      ledger[kBadLoss] = bad_loss;
    }
  }

  SHIM_BOTH void move(bool overflow, bool bad_loss) const {
    float& scale = *u.scale;
    int32_t& clean = u.counters[kClean];
    clean = overflow ? 0 : int32_t(uint32_t(clean) + 1);
    if (!u.dynamic) return;
    // If even the floor overflowed, the scale was not the cause, and would now only make gradients underflow.
    if (!overflow && u.counters[kBottomed]) scale = fmaxf(scale, u.neutral);
    u.counters[kBottomed] = overflow && scale <= u.floor;
    if (overflow) {
      scale = fmaxf(u.floor, bad_loss ? fmaxf(scale / 2, fminf(scale, u.neutral)) : scale / 2);
    } else if (clean >= u.window) {
      scale = fminf(scale * 2, u.ceiling);
      clean = 0;
    }
  }
};

struct FinishStep {
  int32_t* ledger;

  SHIM_BOTH void operator()() const {
    if (!ledger[kPending]) {
      ++ledger[kTaken];
      ledger[kStreak] = 0;
      return;
    }
    int32_t* entry = ledger + kRing + 2 * (uint32_t(ledger[kSkipped]) % kRingSize);
    entry[0] = ledger[kLossId];
    entry[1] = ledger[kScale];
    ++ledger[kSkipped];
    ++ledger[kStreak];
    ledger[kPending] = 0;
  }
};

SHIM_BOTH float square_at(const Squares& squares, int64_t i) {
  return i < squares.first_size ? squares.first[i] : squares.second[i - squares.first_size];
}

SHIM_BOTH void write_clip_factor(float sum, float max_norm, float* norm, float* factor) {
  const float total = sqrtf(sum), ratio = max_norm / (total + 1e-6f);
  *norm = total;
  *factor = ratio > 1 ? 1 : ratio;  // NaN stays NaN, as in torch
}

#ifdef __CUDACC__
template <class Task>
__global__ void run_task(const Task task) {
  task();
}

__global__ void clip_factor_kernel(Squares squares, float max_norm, float* norm, float* factor) {
  float sum = 0;
  for (int64_t i = threadIdx.x; i < squares.size; i += device::kThreads) sum += square_at(squares, i);
  sum = device::block_sum(sum);
  if (threadIdx.x == 0) write_clip_factor(sum, max_norm, norm, factor);
}
#endif

template <class Task>
void run_once(Place place, const Task& task) {
  if (place.device < 0) return task();
#ifdef __CUDACC__
  const DeviceGuard guard(place.device);
  run_task<<<1, 1, 0, static_cast<cudaStream_t>(place.stream)>>>(task);
  check(cudaGetLastError());
#else
  no_cuda();
#endif
}

void clear_flag(Place place, int32_t* flag) { run_once(place, ClearFlag{flag}); }

void update_scale(Place place, const ScaleUpdate& update, const std::vector<int32_t*>& ledgers) {
  run_once(place, UpdateScale{update, true, ledgers.empty() ? nullptr : ledgers[0]});
  for (size_t i = 1; i < ledgers.size(); ++i) run_once(place, UpdateScale{update, false, ledgers[i]});
}

void finish_step(Place place, int32_t* ledger) { run_once(place, FinishStep{ledger}); }

void clip_factor(Place place, Squares squares, float max_norm, float* norm, float* factor) {
  if (place.device < 0) {
    double sum = 0;
    for (int64_t i = 0; i < squares.size; ++i) sum += square_at(squares, i);
    return write_clip_factor(float(sum), max_norm, norm, factor);
  }
#ifdef __CUDACC__
  const DeviceGuard guard(place.device);
  const auto stream = static_cast<cudaStream_t>(place.stream);
  clip_factor_kernel<<<1, device::kThreads, 0, stream>>>(squares, max_norm, norm, factor);
  check(cudaGetLastError());
#else
  no_cuda();
#endif
}

std::string cuda_problem(int device) {
  try {
#ifdef __CUDACC__
    const DeviceGuard guard(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, clip_factor_kernel));
#else
    no_cuda();
#endif
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "";
}

}  // namespace shim
