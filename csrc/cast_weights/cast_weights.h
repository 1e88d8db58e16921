// bfloat16 copies of many float32 tensors, rounded to nearest with ties to even.
#pragma once

#include <vector>

#include "common/portable.h"

namespace wsc {

struct CastEntry {
  const float* source;  // (size,)
  void* destination;    // (size,), bfloat16
  int size;
};

void cast_weights(const std::vector<CastEntry>& entries, Context& context);

}  // namespace wsc
