// Bookkeeping on device scalars, so that the host never has to wait for them. See shim/kernels/settings.py.
#pragma once

#include "job.h"
#include "scalar_tasks.h"

namespace shim {

void clear_flag(Place place, int32_t* flag);
void update_scale(Place place, const ScaleUpdate& update, const std::vector<int32_t*>& ledgers);
void finish_step(Place place, int32_t* ledger);
void clip_factor(Place place, Squares squares, float max_norm, float* norm, float* factor);

}  // namespace shim
