// Records launches for tests/emulator/recording.py, running none or only some of their blocks.
#pragma once

#include <string>

#include "runtime.h"

namespace wsc::emulator {

// While recording, a call does not change the caller's tensors.
bool is_recording();
// False while launches are only recorded, so that a call needs no device memory.
bool runs_blocks();
// Returns the first fault, or an empty string.
std::string record_launch(const Launch& launch);

}  // namespace wsc::emulator
