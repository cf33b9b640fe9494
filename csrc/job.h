// What the binding hands to the kernels. Nothing here knows of Python or of CUDA's headers.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shim {

constexpr int kMaxColumns = 6;
constexpr int kMaxSettings = 9;
constexpr int kChunk = 8192;  // elements of one tensor that one block of threads works on

enum Dtype : uint8_t { kAbsent, kFloat32, kFloat16, kBfloat16, kInt32 };

// How a rule uses one of its lists of tensors.
enum Access : unsigned {
  kIn = 1,
  kOut = 2,
  kInOut = kIn | kOut,
  kOptional = 4,      // the list, or any tensor in it, may be None
  kFloat32Only = 8,   // lets the compiler drop the other dtypes' code
  kSingle = 16,       // one element, read once for the whole row
  kState = kInOut | kFloat32Only,
  kCounter = kSingle | kFloat32Only,
};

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

// What all rows share. Any pointer may be null.
struct Shared {
  const int32_t* skip;
  int32_t* flag;
  const float* factor;
  const float* per_row;
  const float* device_settings;  // overrides `settings`, so that a captured graph can follow a schedule
  float* partials;               // one entry per chunk and sum
  float* sums;                   // one entry per row and sum
  float settings[kMaxSettings];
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

// Each file in rules/ adds its own.
inline std::vector<Operation>& operations() {
  static std::vector<Operation> all;
  return all;
}

inline int64_t chunks_in(int64_t size) { return (size + kChunk - 1) / kChunk; }

}  // namespace shim
