// What the host and a kernel agree on.
#pragma once

#include "platform.h"

namespace shim::gpu {

constexpr int kThreads = 256;

// The table of tensors is a kernel argument: that needs no copy to the device, and survives graph capture.
// Launching costs more the larger it is, so short lists get a short table. Not every driver takes the long one.
constexpr int kShortTable = 3840;
constexpr int kLongTable = 32512;

template <int Columns, int Bytes>
struct Table {
  struct Entry {
    void* data[Columns];
    int64_t size;
    int first_chunk;
    unsigned dtypes;
  };
  static constexpr int kCapacity = Bytes / sizeof(Entry);
  int64_t first_row;
  int rows, chunks;
  Entry entry[kCapacity];
};

}  // namespace shim::gpu
