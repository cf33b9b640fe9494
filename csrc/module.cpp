// The Python binding. Everything is checked here, before any kernel runs.
#include <pybind11/stl.h>

#include "gpu/kernel.h"
#include "lists.h"
#include "look_ahead.h"
#include "scalars.h"
#include "tensor.h"

namespace py = pybind11;

namespace shim {
namespace {

// Once this many chunks are ready they are launched, so that the GPU works while the host reads the other rows.
constexpr int64_t kFirstLaunch = 4096;

const Operation& find(const std::string& name) {
  for (const Operation& operation : operations())
    if (operation.name == name) return operation;
  throw py::value_error("there is no operation named " + name);
}

// Fills in a row, or returns false if the kernels can't take it.
bool read_row(const Operation& operation, const std::vector<py::object>& columns, size_t index, int device, Row& row) {
  Flat lead, other;
  for (size_t c = 0; c < columns.size(); ++c) {
    const unsigned access = operation.columns[c];
    if (!columns[c].is_none()) look_ahead(columns[c], index);
    const py::handle tensor = columns[c].is_none() ? Py_None : PyTuple_GET_ITEM(columns[c].ptr(), index);
    if (tensor.is_none() && (access & kOptional)) continue;
    Flat& flat = c == 0 ? lead : other;
    if (!flatten(tensor, flat) || flat.device != device || flat.dtype == kInt32) return false;
    if ((access & kFloat32Only) && flat.dtype != kFloat32) return false;
    if (access & kSingle ? flat.size != 1 : c > 0 && !flat.laid_out_like(lead)) return false;
    // DLPack ignores a lazy negation. Autograd makes one for the imaginary part of a conjugate, dense at size 1 only.
    if (flat.size == 1 && !(access & kFloat32Only) && tensor.attr("is_neg")().ptr() == Py_True) return false;
    row.data[c] = flat.data, row.dtype[c] = flat.dtype;
  }
  row.size = lead.size;
  return true;
}

template <class T>
T* optional_pointer(py::handle tensor, const char* name, int64_t size, Place place) {
  return tensor.is_none() ? nullptr : pointer<T>(tensor, name, size, place);
}

// The lists as tuples, which keep their tensors alive and their length fixed.
std::vector<py::object> checked_columns(const Operation& operation, py::sequence lists) {
  if (lists.size() != operation.columns.size())
    throw py::value_error(operation.name + " takes " + std::to_string(operation.columns.size()) + " lists of tensors");
  std::vector<py::object> columns;
  for (size_t c = 0; c < operation.columns.size(); ++c) {
    const bool optional = operation.columns[c] & kOptional;
    const py::object list = lists[c];
    columns.push_back(optional && list.is_none() ? list : py::tuple(list));
    if (columns[c].is_none()) continue;
    if (py::len(columns[c]) != py::len(columns[0]))
      throw py::value_error(operation.name + ": the lists of tensors must have one length");
    for (py::handle tensor : py::tuple(columns[c]))
      if (!optional || !tensor.is_none()) check_type(tensor);
  }
  return columns;
}

py::tuple apply(const std::string& name, int device, py::sequence lists, py::object settings, py::object skip,
                py::object flag, py::object factor, py::object per_row, py::object allocate) {
  const Operation& operation = find(name);
  const std::vector<py::object> columns = checked_columns(operation, lists);
  const int64_t rows = py::len(columns[0]);

  Job job{{device, nullptr}, {}, 0, {}};
  Shared& shared = job.shared;
  if (py::isinstance<py::tuple>(settings) || py::isinstance<py::list>(settings)) {
    const py::tuple values(settings);
    if (int(values.size()) != operation.settings)
      throw py::value_error(name + " takes " + std::to_string(operation.settings) + " settings");
    for (int i = 0; i < operation.settings; ++i) shared.settings[i] = float(double(py::float_(py::object(values[i]))));
  } else {
    shared.device_settings = pointer<float>(settings, "settings", operation.settings, job.place);
  }
  shared.skip = optional_pointer<int32_t>(skip, "skip", 1, job.place);
  shared.flag = optional_pointer<int32_t>(flag, "flag", 1, job.place);
  shared.factor = optional_pointer<float>(factor, "factor", 1, job.place);
  if (operation.per_row) shared.per_row = pointer<float>(per_row, "per_row", rows * operation.per_row, job.place);
  const auto run = [&] {
    job.place = place_of(device);
    operation.run(job);
    job.done = job.rows.size();
  };

  const bool adds_up = operation.sums && !allocate.is_none();  // which needs to know all the rows first
  py::list left_out;
  int64_t chunks = 0, next_launch = kFirstLaunch;
  job.rows.reserve(rows);
  for (int64_t i = 0; i < rows; ++i) {
    Row& row = job.rows.emplace_back();
    if (!read_row(operation, columns, i, device, row)) {
      row = Row{};  // stays in place, empty, so that row numbers still index per_row and the sums
      left_out.append(i);
    }
    chunks += chunks_in(row.size);
    if (!adds_up && chunks >= next_launch) run(), next_launch = 4 * chunks;
  }

  py::object sums = py::none(), partials;
  if (adds_up) {
    sums = allocate(rows * operation.sums);
    shared.sums = pointer<float>(sums, "sums", rows * operation.sums, job.place);
    if (device >= 0) {
      partials = allocate(chunks * operation.sums);
      shared.partials = pointer<float>(partials, "partials", chunks * operation.sums, job.place);
    }
  }
  if (chunks || (rows && shared.sums)) run();  // either proves that the device exists
  return py::make_tuple(left_out, sums);
}

void bind_update_scale(py::object scale, py::object counters, py::object overflow, py::object loss, py::tuple ledgers,
                       bool dynamic, int window, float floor, float ceiling, float neutral, int loss_id) {
  const Place place = place_of(require(scale, "scale", kFloat32, 1).device);
  const ScaleUpdate update{pointer<float>(scale, "scale", 1, place),
                           pointer<int32_t>(counters, "counters", kCounters, place),
                           pointer<int32_t>(overflow, "the overflow flag", 1, place),
                           pointer<float>(loss, "loss", 1, place),
                           dynamic, window, floor, ceiling, neutral, loss_id};
  std::vector<int32_t*> pointers;
  for (py::handle ledger : ledgers) pointers.push_back(pointer<int32_t>(ledger, "ledger", kLedgerSize, place));
  update_scale(place, update, pointers);
}

void bind_finish_step(py::object ledger) {
  const Flat flat = require(ledger, "ledger", kInt32, kLedgerSize);
  finish_step(place_of(flat.device), static_cast<int32_t*>(flat.data));
}

void bind_clear_flag(py::object flag) {
  const Flat flat = require(flag, "the overflow flag", kInt32, 1);
  clear_flag(place_of(flat.device), static_cast<int32_t*>(flat.data));
}

void bind_clip_factor(py::object squares, py::object more, float max_norm, py::object norm, py::object factor) {
  const Flat flat = require(squares, "squares", kFloat32, -1);
  const Place place = place_of(flat.device);
  const int64_t extra = more.is_none() ? 0 : require(more, "squares", kFloat32, -1).size;
  const Squares all{static_cast<float*>(flat.data), optional_pointer<float>(more, "squares", extra, place), flat.size,
                    flat.size + extra};
  clip_factor(place, all, max_norm, pointer<float>(norm, "norm", 1, place), pointer<float>(factor, "factor", 1, place));
}

}  // namespace
}  // namespace shim

PYBIND11_MODULE(_shim_kernels, m) {
  m.doc() = "shim's multi-tensor kernels. Use them through shim.kernels.";
  m.attr("interface") = 3;  // shim/kernels/backend.py has the same number
  m.def("attach", shim::attach);
  m.def("attach_gpus", shim::gpu::attach);
  m.def("gpu_sources", shim::gpu::sources);
  m.def("gpu_kernels", shim::gpu::Kernel::names);
  m.def("apply", shim::apply, "Run a rule over lists of tensors. Returns the rows left out, and the sums.");
  m.def("clear_flag", shim::bind_clear_flag);
  m.def("update_scale", shim::bind_update_scale);
  m.def("finish_step", shim::bind_finish_step);
  m.def("clip_factor", shim::bind_clip_factor);
  m.def("gather", shim::gather);
  m.def("same", shim::same);
  m.def("count_none", shim::count_none);
  m.def("looks_ahead", shim::looks_ahead);
}
