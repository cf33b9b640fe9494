// The host's side of gpu/walk.cuh: fills tables with rows, and launches them.
#pragma once

#include <algorithm>

#include "gpu/kernel.h"
#include "gpu/table.h"

namespace shim::gpu {

using pybind11::type_id;  // a type's name in C++, which is how NVRTC is asked for a template's instance

template <class R, class T, bool Ragged>
inline Kernel walk_chunks("walk_chunks", {type_id<R>(), type_id<T>(), Ragged ? "true" : "false"});

template <int Sums, class T>
inline Kernel add_partials("add_partials", {std::to_string(Sums), type_id<T>()});

// Launches as many rows from `first` on as the table holds, and returns their number.
template <class R, class T>
int launch(const Job& job, size_t first) {
  T table;
  table.first_row = first;
  table.rows = int(std::min<size_t>(T::kCapacity, job.rows.size() - first));
  table.chunks = 0;
  uintptr_t address_bits = 0;
  for (int i = 0; i < table.rows; ++i) {
    const Row& row = job.rows[first + i];
    auto& entry = table.entry[i];
    std::copy_n(row.data, R::kColumns, entry.data);
    for (const void* data : entry.data) address_bits |= reinterpret_cast<uintptr_t>(data);
    entry.size = row.size, entry.first_chunk = table.chunks, entry.dtypes = pack_dtypes(row);
    table.chunks += int(chunks_in(row.size));
  }
  const bool ragged = job.shared.sums && address_bits % (4 * sizeof(float));
  Kernel& kernel = ragged ? walk_chunks<R, T, (R::kSums > 0)> : walk_chunks<R, T, false>;
  if (table.chunks) kernel.launch(job.place, table.chunks, kThreads, table, job.shared);
  if constexpr (R::kSums > 0) {
    if (job.shared.sums) add_partials<R::kSums, T>.launch(job.place, table.rows, kThreads, table, job.shared);
  }
  return table.rows;
}

template <class R>
void walk(const Job& job) {
  using Short = Table<R::kColumns, kShortTable>;
  using Long = Table<R::kColumns, kLongTable>;
  for (size_t row = job.done; row < job.rows.size();) {
    const bool use_long = job.rows.size() - row > Short::kCapacity && takes_long_arguments(job.place.device);
    row += use_long ? launch<R, Long>(job, row) : launch<R, Short>(job, row);
  }
}

}  // namespace shim::gpu
