#include "common/rows_cpu.h"

// After the driver, whose functions it calls.
#include "weighted_gather/kernels.h"
