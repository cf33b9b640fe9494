// Bookkeeping on device scalars, so that the host never has to wait for them. See shim/kernels/settings.py.
#pragma once

#include "job.h"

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

void clear_flag(Place place, int32_t* flag);
void update_scale(Place place, const ScaleUpdate& update, const std::vector<int32_t*>& ledgers);
void finish_step(Place place, int32_t* ledger);
void clip_factor(Place place, Squares squares, float max_norm, float* norm, float* factor);

// Why this build can't run on a GPU, or an empty string.
std::string cuda_problem(int device);

}  // namespace shim
