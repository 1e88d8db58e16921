#include "common/rows_cuda.cuh"

// After the driver, whose functions it calls.
#include "weighted_gather/kernels.h"
