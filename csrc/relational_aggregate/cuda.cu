#include "common/rows_cuda.cuh"

// After the driver, whose functions it calls.
#include "relational_aggregate/kernels.h"
