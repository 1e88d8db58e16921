#pragma once

#include "common/portable.h"

namespace wsc {

struct AddReluArgs {
  Dtype dtype;
  int64_t row_count;
  int width;
  const void *first, *second;  // (rows, C)
  void* output;                // (rows, C)
};

void add_relu(const AddReluArgs& args, Context& context);

}  // namespace wsc
