#pragma once

#include "group/group.h"

namespace wsc {

constexpr int kOffsetWidth = 3;

struct GroupConvLayer : GatherSizes {
  const void* values;   // (B, N, C) real
  const void* offsets;  // (B, M, k, 3) real
  const void* matrix;   // (3, C) real
  double slope;
};

struct GroupConvArgs : GroupConvLayer {
  const int64_t* indices;  // (B, M, k)
  void* output;            // (B, M, k, C)
};

struct GroupConvBackwardArgs : GroupConvLayer {
  const void* grad;  // (B, M, k, C)
  ReverseGraph graph;
  void* grad_values;  // (B, N, C) real
  void* grad_matrix;  // (3, C) real
};

void group_conv(const GroupConvArgs& args, Context& context);
void group_conv_backward(const GroupConvBackwardArgs& args, Context& context);

}  // namespace wsc
