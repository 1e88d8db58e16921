// Selections that take one instruction on recent GPUs, and plain C++ elsewhere.
#pragma once

#include "common/warp.cuh"

namespace wsc::gpu {

// The maximum, or NaN if either operand is NaN.
template <class R>
__device__ __forceinline__ R max_or_nan(R a, R b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<R, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  } else
#endif
  {
    return a > b || a != a ? a : b;
  }
}

// Each 16-bit half of the result is 0xffff where those of `a` and `b` are equal, and 0 elsewhere.
// The halves must be integers below 0x7c00, which compare as float16 values do.
__device__ __forceinline__ uint32_t mask_equal_halves(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  asm("set.eq.u32.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  return ((a ^ b) & 0xffffu ? 0 : 0xffffu) | ((a ^ b) >> 16 ? 0 : 0xffff0000u);
#endif
}

}  // namespace wsc::gpu
