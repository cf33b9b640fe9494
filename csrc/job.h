// What the binding hands to the kernels. Nothing here knows of Python or of CUDA's headers.
#pragma once

#include <string>
#include <vector>

#include "rule.h"

namespace shim {

struct Place {
  int device;  // -1 for the CPU
  void* stream;
};

// The i-th tensor of every list. They are dense and have one layout, so each is a flat array.
struct Row {
  void* data[kMaxColumns];
  int64_t size;
  Dtype dtype[kMaxColumns];
};

struct Job {
  Place place;
  std::vector<Row> rows;
  size_t done;  // rows that an earlier run has had
  Shared shared;
};

struct Operation {
  std::string name;
  std::vector<unsigned> columns;
  int settings, sums, per_row;
  void (*run)(const Job&);
};

const std::vector<Operation>& operations();

inline int64_t chunks_in(int64_t size) { return (size + kChunk - 1) / kChunk; }

inline unsigned pack_dtypes(const Row& row) {
  unsigned packed = 0;
  for (int c = 0; c < kMaxColumns; ++c) packed |= unsigned(row.dtype[c]) << 4 * c;
  return packed;
}

}  // namespace shim
