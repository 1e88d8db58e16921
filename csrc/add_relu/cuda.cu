#include "common/rows_cuda.cuh"

// After the driver, whose functions it calls.
#include "add_relu/kernels.h"
