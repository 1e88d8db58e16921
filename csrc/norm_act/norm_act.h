#pragma once

#include "common/batch_norm.h"

namespace wsc {

// G groups of R rows. A row's value is the sum of its entry in `rows` and its group's shift.
struct Matrix {
  Dtype dtype;
  int64_t group_count, group_height;
  int width;
  const void* rows;    // (G·R, C)
  const void* shifts;  // (G, C), or null
};

struct NormActLayer : Matrix {
  const int* counts;  // (G·R), or null; a row with count 0 gives 0
  double slope;
};

// In training without `norm.statistics`, they are taken from the rows.
struct NormActArgs : NormActLayer {
  BatchNormArgs norm;
  void* output;  // (G·R, C)
};

struct NormActBackwardArgs : NormActLayer {
  BatchNormBackwardArgs norm;
  const void* grad;     // (G·R, C)
  void* grad_rows;      // (G·R, C)
  bool own_statistics;  // whether grad_rows includes the gradients of mean and variance
};

// statistics: (3, C) real; see WriteStatistics.
void row_statistics(const Matrix& matrix, void* statistics, Context& context);
void norm_act(const NormActArgs& args, Context& context);
void norm_act_backward(const NormActBackwardArgs& args, Context& context);

}  // namespace wsc
