#include "scalars.h"

#include "gpu/kernel.h"
#include "gpu/table.h"

namespace shim {
namespace {

template <class Task>
gpu::Kernel task_kernel("run_task", {pybind11::type_id<Task>()});
gpu::Kernel clip_factor_kernel("clip_factor", {std::to_string(gpu::kThreads)});

template <class Task>
void run_once(Place place, const Task& task) {
  place.device < 0 ? task() : task_kernel<Task>.launch(place, 1, 1, task);
}

}  // namespace

void clear_flag(Place place, int32_t* flag) { run_once(place, ClearFlag{flag}); }

void update_scale(Place place, const ScaleUpdate& update, const std::vector<int32_t*>& ledgers) {
  run_once(place, UpdateScale{update, true, ledgers.empty() ? nullptr : ledgers[0]});
  for (size_t i = 1; i < ledgers.size(); ++i) run_once(place, UpdateScale{update, false, ledgers[i]});
}

void finish_step(Place place, int32_t* ledger) { run_once(place, FinishStep{ledger}); }

void clip_factor(Place place, Squares squares, float max_norm, float* norm, float* factor) {
  if (place.device >= 0) return clip_factor_kernel.launch(place, 1, gpu::kThreads, squares, max_norm, norm, factor);
  double sum = 0;
  for (int64_t i = 0; i < squares.size; ++i) sum += square_at(squares, i);
  write_clip_factor(float(sum), max_norm, norm, factor);
}

}  // namespace shim
