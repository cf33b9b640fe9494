// Runs a rule on a GPU: one block for each chunk of each tensor.
#pragma once

#include "gpu/packet.cuh"
#include "gpu/reduce.cuh"

// An argument that is read where it lies, and never copied into each thread's memory.
#if __CUDA_ARCH__ >= 700
#define SHIM_IN_PLACE const __grid_constant__
#else
#define SHIM_IN_PLACE const
#endif

namespace shim::gpu {

// One thread's packets of a chunk: every `Step`-th of [begin, end).
// `Unroll` of them are in flight at once, to cover the memory's latency.
template <class R, int Width, int Step, int Unroll = (R::kColumns <= 3 ? 4 : 1)>
__device__ __forceinline__ void sweep(const R& rule, char* const* data, const Dtype* dtype, int begin, int end,
                                      Findings& found) {
#pragma unroll 1
  for (int first = begin; first < end; first += Unroll * Step) {
    uint4 raw[Unroll][R::kColumns] = {};
#pragma unroll
    for (int u = 0; u < Unroll; ++u)
#pragma unroll
      for (int c = 0; c < R::kColumns; ++c)
        if ((R::access(c) & kIn) && first + u * Step < end)
          raw[u][c] = fetch<Width>(data[c], dtype[c], first + u * Step);
#pragma unroll
    for (int u = 0; u < Unroll; ++u) {
      if (first + u * Step >= end) break;
      float out[R::kColumns][4] = {};
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        float x[R::kColumns];
#pragma unroll
        for (int c = 0; c < R::kColumns; ++c) x[c] = R::access(c) & kIn ? decode(raw[u][c], dtype[c], lane) : 0.0f;
        rule(x, found);
#pragma unroll
        for (int c = 0; c < R::kColumns; ++c) out[c][lane] = x[c];
      }
#pragma unroll
      for (int c = 0; c < R::kColumns; ++c)
        if (R::access(c) & kOut) store<Width>(data[c], dtype[c], first + u * Step, out[c]);
    }
  }
}

// Widening moves so few bytes for each element that looking at the dtypes would hold it up. So they are constants here.
template <class R>
__device__ __forceinline__ void sweep_packets(const R& rule, char* const* data, const Dtype* dtype, int packets,
                                              Findings& found) {
  if constexpr (R::kWidens) {
    if (packets == kChunk / 4 && dtype[0] != kFloat32 && dtype[1] == kAbsent && dtype[2] == kFloat32) {
      const Dtype known[] = {dtype[0] == kFloat16 ? kFloat16 : kBfloat16, kAbsent, kFloat32};
      return sweep<R, 4, kThreads, 4>(rule, data, known, threadIdx.x % kThreads, kChunk / 4, found);
    }
  }
  sweep<R, 4, kThreads>(rule, data, dtype, threadIdx.x, packets, found);
}

// Several blocks a multiprocessor, so that the others keep the memory busy while one looks up its row.
// Unrolled rules get fewer, or they would run out of registers.
// `Ragged` is for sums over tensors that may be unaligned. It is a kernel apart, since it costs registers.
template <class R, class T, bool Ragged>
__global__ __launch_bounds__(kThreads, R::kColumns <= 3 ? 3 : 1024 / kThreads)
void walk_chunks(SHIM_IN_PLACE T table, SHIM_IN_PLACE Shared shared) {
  if (shared.skip && *shared.skip) return;
  int row = 0;  // the last one that starts at or before this block, which passes over empty rows
  for (int past = table.rows; past - row > 1;) {
    const int middle = (row + past) / 2;
    if (table.entry[middle].first_chunk <= int(blockIdx.x)) row = middle;
    else past = middle;
  }
  const auto& entry = table.entry[row];

  const int64_t start = int64_t(blockIdx.x - entry.first_chunk) * kChunk;
  const int size = entry.size - start < kChunk ? int(entry.size - start) : kChunk;
  char* data[R::kColumns];
  Dtype dtype[R::kColumns];
  bool aligned = true;
#pragma unroll
  for (int c = 0; c < R::kColumns; ++c) {
    dtype[c] = Dtype(entry.dtypes >> 4 * c & 15);
    if (R::access(c) & kFloat32Only)
      dtype[c] = (R::access(c) & kOptional) && dtype[c] == kAbsent ? kAbsent : kFloat32;
    const int bytes = dtype[c] == kFloat32 ? 4 : 2;
    data[c] = static_cast<char*>(entry.data[c]) + start * bytes;
    if (R::access(c) & kInOut) aligned &= (reinterpret_cast<uintptr_t>(data[c]) & (4 * bytes - 1)) == 0;
    // A packet of half is only 8 bytes, so a thread's own loads keep too little in flight.
    if (R::kColumns <= 3 && R::access(c) == kIn && bytes == 2 && dtype[c] != kAbsent) prefetch(data[c], size * bytes);
  }
  const R rule = make_rule<R>(shared, entry.data, entry.dtypes, table.first_row + row);
  if (rule.idle()) return;

  Findings found;
  // A warp's threads take neighbouring packets, so that their accesses coalesce.
  int packets = aligned ? size / 4 : 0;
  sweep_packets(rule, data, dtype, packets, found);
  if (Ragged && !aligned) {
    // The same order of additions, or ranks that hold a gradient at different addresses could clip it apart.
    packets = size / 4;
#pragma unroll 1
    for (int packet = threadIdx.x; packet < packets; packet += kThreads)
      sweep<R, 1, 1>(rule, data, dtype, 4 * packet, 4 * packet + 4, found);
  }
  sweep<R, 1, kThreads>(rule, data, dtype, 4 * packets + threadIdx.x, size, found);
  if (found.non_finite && shared.flag) *shared.flag = 1;
  if (!shared.partials) return;
#pragma unroll
  for (int k = 0; k != R::kSums; ++k) {
    const float sum = block_sum(found.sum[k]);
    if (threadIdx.x == 0) shared.partials[int64_t(blockIdx.x) * R::kSums + k] = sum;
  }
}

// One block a row. A second pass, not atomics, so that every run adds in the same order.
template <int Sums, class T>
__global__ __launch_bounds__(kThreads) void add_partials(SHIM_IN_PLACE T table, SHIM_IN_PLACE Shared shared) {
  if (shared.skip && *shared.skip) return;
  const int row = blockIdx.x;
  const int end = row + 1 < table.rows ? table.entry[row + 1].first_chunk : table.chunks;
  for (int k = 0; k < Sums; ++k) {
    float sum = 0;
    for (int chunk = table.entry[row].first_chunk + threadIdx.x; chunk < end; chunk += kThreads)
      sum += shared.partials[int64_t(chunk) * Sums + k];
    sum = block_sum(sum);
    if (threadIdx.x == 0) shared.sums[(table.first_row + row) * Sums + k] = sum;
  }
}

}  // namespace shim::gpu
