#include "recorder.h"

#include <dlfcn.h>

#include <optional>
#include <vector>

#include "scheduler.h"
#include "tracer.h"

namespace wsc::emulator {
namespace {

// These two mirror the ctypes structures in tests/emulator/recording.py.
struct RecordingOptions {
  uint64_t traced_block_count;
  // The first `producer_count` launches run their whole grid, since later launches may read their
  // results, unless their traced blocks extrapolate to more than `max_request_count` requests.
  uint64_t producer_count, max_request_count;
};
struct LaunchRecord {
  uint64_t kernel_offset;  // in the library
  uint64_t grid[3], thread_count, shared_bytes;
  uint64_t traced_block_count, finished_block_count, buffer_bytes;
  uint64_t global_requests, global_sectors, global_bytes, shared_requests, bank_conflicts;
};

std::optional<RecordingOptions> options;
std::vector<LaunchRecord> records;

std::string trace_grid(const Launch& launch, LaunchRecord& record) {
  const uint64_t block_count = record.grid[0] * record.grid[1] * record.grid[2];
  AccessCounters counters;
  const auto on_block_finished = [&] {
    ++record.finished_block_count;
    if (!active_counters) return true;
    if (++record.traced_block_count < options->traced_block_count) return true;
    active_counters = nullptr;
    const uint64_t request_count = counters.global_requests + counters.shared_requests;
    return records.size() <= options->producer_count &&
           request_count * block_count / record.traced_block_count <= options->max_request_count;
  };
  GuardedMemory shared("shared memory", launch.shared_bytes, 128);
  active_counters = &counters;
  const std::string fault = run_grid(launch, shared, on_block_finished);
  active_counters = nullptr;
  for (const GuardedMemory* buffer : counters.buffers) record.buffer_bytes += buffer->size();
  record.global_requests = counters.global_requests;
  record.global_sectors = counters.global_sectors;
  record.global_bytes = counters.global_bytes;
  record.shared_requests = counters.shared_requests;
  record.bank_conflicts = counters.bank_conflicts;
  return fault;
}

bool has_unfinished_launch() {
  for (const LaunchRecord& record : records) {
    if (record.finished_block_count < record.grid[0] * record.grid[1] * record.grid[2]) return true;
  }
  return false;
}

}  // namespace

bool is_recording() { return options.has_value(); }
bool runs_blocks() { return !options || options->traced_block_count; }

std::string record_launch(const Launch& launch) {
  const bool has_partial_inputs = has_unfinished_launch();
  Dl_info library;
  dladdr(launch.kernel, &library);
  LaunchRecord& record = records.emplace_back(LaunchRecord{
      uint64_t(static_cast<const char*>(launch.kernel) - static_cast<char*>(library.dli_fbase)),
      {launch.grid.x, launch.grid.y, launch.grid.z},
      uint64_t{launch.block.x} * launch.block.y * launch.block.z,
      launch.shared_bytes});
  if (!runs_blocks()) return "";
  const std::string fault = trace_grid(launch, record);
  if (fault.empty() || !has_partial_inputs) return fault;
  record.traced_block_count = 0;  // the fault may be the result of an earlier, skipped block
  return "";
}

extern "C" [[gnu::visibility("default")]] void start_recording(const void* requested) {
  options = *static_cast<const RecordingOptions*>(requested);
  records.clear();
}

// Returns the records, which stay valid until the next start_recording.
extern "C" [[gnu::visibility("default")]] const void* stop_recording(uint64_t* record_count) {
  options.reset();
  *record_count = records.size();
  return records.data();
}

}  // namespace wsc::emulator
