#include "common/rows_cpu.h"

// After the driver, whose functions it calls.
#include "add_relu/kernels.h"
