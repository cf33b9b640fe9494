// The arithmetic of scalars.h, for the CPU and the GPU alike.
#pragma once

#include "platform.h"

namespace shim {

enum Counter { kClean, kBottomed, kCounters };
enum Slot { kPending, kLossId, kScale, kBadLoss, kTaken, kSkipped, kStreak, kRing };
constexpr int kRingSize = 64;
constexpr int kLedgerSize = kRing + 2 * kRingSize;

struct ScaleUpdate {
  float* scale;
  int32_t* counters;
  const int32_t* overflow;
  const float* loss;
  bool dynamic;
  int window;
  float floor, ceiling, neutral;
  int loss_id;
};

// Two vectors of squared norms, which count as one: joining them would cost the host more than all the rest.
struct Squares {
  const float *first, *second;
  int64_t first_size, size;
};

struct ClearFlag {
  int32_t* flag;

  void operator()() const { *flag = 0; }
};

struct UpdateScale {
  ScaleUpdate u;
  bool moves;       // false when the launch only marks one more ledger
  int32_t* ledger;  // may be null

  void operator()() const {
    const bool overflow = u.dynamic && *u.overflow, bad_loss = non_finite(*u.loss);
    if (moves) move(overflow, bad_loss);
    if (overflow && ledger && (!ledger[kPending] || ledger[kLossId] == u.loss_id)) {
      ledger[kPending] = 1;
      ledger[kLossId] = u.loss_id;
      ledger[kScale] = bit_cast<int32_t>(*u.scale);
      ledger[kBadLoss] = bad_loss;
    }
  }

  void move(bool overflow, bool bad_loss) const {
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

  void operator()() const {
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

inline float square_at(const Squares& squares, int64_t i) {
  return i < squares.first_size ? squares.first[i] : squares.second[i - squares.first_size];
}

inline void write_clip_factor(float sum, float max_norm, float* norm, float* factor) {
  const float total = sqrtf(sum), ratio = max_norm / (total + 1e-6f);
  *norm = total;
  *factor = ratio > 1 ? 1 : ratio;  // NaN stays NaN, as in torch
}

}  // namespace shim
