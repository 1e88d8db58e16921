// Groups the memory accesses of a warp's lanes into requests, and counts sectors and bank
// conflicts.
//
// Kernels compiled with -fsanitize=thread call the tracer before each load and store. The n-th
// execution of one instruction by each lane since the warp last converged forms one request.
#pragma once

#include <cstddef>
#include <cstdint>
#include <set>

#include "memory.h"

namespace wsc::emulator {

struct AccessCounters {
  uint64_t global_requests = 0;
  uint64_t global_sectors = 0;  // distinct 32-byte sectors, summed over requests
  uint64_t global_bytes = 0;    // distinct bytes, summed over requests
  uint64_t shared_requests = 0;
  uint64_t bank_conflicts = 0;  // wavefronts beyond the minimum for the access width
  std::set<const GuardedMemory*> buffers;
};

// Where accesses are counted, or null while tracing is off.
extern AccessCounters* active_counters;

// Records an access of 1, 2, 4, 8 or 16 bytes by the running thread. `instruction` identifies it.
void trace_access(uintptr_t instruction, const void* address, size_t bytes);
// Counts the pending requests. Called wherever all lanes of the running warp have converged.
void flush_requests();

}  // namespace wsc::emulator
