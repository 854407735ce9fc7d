// Operations on single registers for which one vendor has an instruction that its compiler does
// not find by itself. The portable forms serve the other vendor and the simulator.
#pragma once

#include "gpu/gpu.h"

// The low halves of two words, or their high halves, as one word.
DEVICE u32 join_halves(u32 first, u32 second, bool high) {
#ifdef __AMDGCN__
  return __builtin_amdgcn_perm(second, first, high ? 0x07060302 : 0x05040100);
#else
  return high ? first >> 16 | (second & 0xffff0000u) : (first & 0xffffu) | second << 16;
#endif
}

// Rounds two numbers to the 16-bit type T and puts them in one register, the first in its low half.
template <class T> DEVICE u32 pack_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && !defined(FARM_SIMULATOR)
  u32 word;
  if constexpr (IS_BF16<T>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  if constexpr (IS_BF16<T>)
    return u32{float_to_bf16(low).bits} | u32{float_to_bf16(high).bits} << 16;
  else return u32{float_to_half(low).bits} | u32{float_to_half(high).bits} << 16;
#endif
}

// The same for softmax weights. Without an instruction for bf16, a tie rounds up and a NaN may be
// lost, which takes a third of the instructions. The softmax's sum has the NaN too, and passes it
// on to the result.
template <class T> DEVICE u32 pack_weights(float low, float high) {
#if !defined(__CUDA_ARCH__) || defined(FARM_SIMULATOR)
  if constexpr (IS_BF16<T>)
    return join_halves(f32_bits(low) + 0x8000, f32_bits(high) + 0x8000, true);
#endif
  return pack_pair<T>(low, high);
}

// Tells the compiler that every lane of the warp has this value, so that it can branch on it
// without masking lanes.
DEVICE int warp_uniform(int value) {
#ifdef __AMDGCN__
  return __builtin_amdgcn_readfirstlane(value);
#else
  return shuffle(value, 0);
#endif
}

// Gives `value`, and makes AMD's compiler forget what it knows of it.
DEVICE int opaque(int value) {
#ifdef __AMDGCN__
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// Keeps the instruction scheduler from moving a memory or matrix instruction across this point.
DEVICE void keep_reads_and_products_in_order() {
#ifdef __AMDGCN__
  constexpr int VECTOR_ALU = 0x2, SCALAR_ALU = 0x4, TRANSCENDENTAL = 0x400;
  __builtin_amdgcn_sched_barrier(VECTOR_ALU | SCALAR_ALU | TRANSCENDENTAL);
#endif
}
