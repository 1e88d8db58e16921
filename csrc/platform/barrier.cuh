// A block barrier for kernels whose warps run different branches.
#pragma once

#include "common/warp.cuh"

namespace wsc::gpu {

// Waits for all threads of the block, which may call it from different branches. `__syncthreads`
// is undefined there: it compiles to an aligned barrier, where all threads must execute the same
// instruction.
__device__ __forceinline__ void sync_across_branches() {
#ifdef __CUDA_ARCH__
  __barrier_sync(0);
#else
  __syncthreads();
#endif
}

}  // namespace wsc::gpu
