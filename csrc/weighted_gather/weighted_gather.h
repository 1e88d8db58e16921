#pragma once

#include "group/group.h"

namespace wsc {

constexpr int kAppendedWidthStep = 8;  // S is a multiple of it, so that rows stay aligned

struct WeightedGatherArgs : GatherSizes {
  const void* features;    // (B, N, C)
  const int64_t* indices;  // (B, M, k)
  const void* weights;     // (B, M, k) real
  void* sums;              // (B, M, C + S)
  const void* appended;    // (B, M, S), or null
  int appended_width;      // S
};

struct WeightedGatherBackwardArgs : GatherSizes {
  const void* grad;     // (B, M, C + S)
  const void* weights;  // (B, M, k) real
  ReverseGraph graph;
  void* grad_features;  // (B, N, C)
  int appended_width;   // S
};

struct InverseDistanceArgs {
  Dtype dtype;
  int64_t row_count;
  int k;
  const void* squared_distances;  // (rows, k) real, ascending
  void* weights;                  // (rows, k) real
};

void compute_inverse_distance_weights(const InverseDistanceArgs& args, Context& context);
void weighted_gather(const WeightedGatherArgs& args, Context& context);
void weighted_gather_backward(const WeightedGatherBackwardArgs& args, Context& context);

}  // namespace wsc
