#include "common/rows_cuda.cuh"

// After the driver, whose functions it calls.
#include "thin_linear/kernels.h"
