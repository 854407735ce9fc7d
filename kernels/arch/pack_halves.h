// Rounds two floats to fp16 and puts them in one register, the first in its low half.
#pragma once

DEVICE u32 pack_halves(float low, float high) {
#if defined(__CUDA_ARCH__) && !defined(FARM_SIMULATOR)
  // One instruction, which runs at a higher rate than the conversion of a single float.
  u32 word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  return u32{float_to_half(low).bits} | u32{float_to_half(high).bits} << 16;
#endif
}
