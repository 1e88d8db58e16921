// The fast exhaustive search on a GPU, in cuda_filter.cu.
#pragma once

#include "knn/knn.h"

namespace wsc {

// Launches the search and returns true, or returns false if `args` is outside its limits.
bool try_knn_filter(const KnnArgs& args, Context& context);

}  // namespace wsc
