#include "common/rows_cpu.h"

// After the driver, whose functions it calls.
#include "thin_linear/kernels.h"
