#include "common/rows_cuda.cuh"

// After the driver, whose functions it calls.
#include "edge_conv/kernels.h"
