// Conversions between floats and 8-bit integers, for quantised models.
//
// A GPU's general conversions and roundings run at an eighth of the rate of its arithmetic, and
// would take most of an int8 GEMM's time. These do without them.
#pragma once

#include "gpu/gpu.h"

// Floats of this size are a whole number apart, so adding it rounds to even.
constexpr float ROUNDING_BIAS = 3 << 22;

// rint(x) + offset, for a small whole offset. It is exact up to 2**21, and a larger x stays large.
DEVICE float round_and_add(float x, float offset) {
  // If x is a product, it must not become part of a fused multiply-add, or a tie would not be one.
#if defined(__CUDA_ARCH__) && !defined(FARM_SIMULATOR)
  return __fadd_rn(x, ROUNDING_BIAS) - (ROUNDING_BIAS - offset);
#else
#ifdef __AMDGCN__
  asm("" : "+v"(x));
#endif
  return (x + ROUNDING_BIAS) - (ROUNDING_BIAS - offset);
#endif
}

// rint(x), kept within bounds that are small whole numbers.
DEVICE float round_within(float x, float low, float high) {
  return round_and_add(fminf(fmaxf(x, low), high), 0);
}

// The nearest value of T, which is i8 or u8. Ties go to the even one, and a NaN gives zero.
template <class T> DEVICE T quantise(float x) {
  constexpr float LOW = IS_SIGNED<T> ? -128 : 0;
  return f32_bits(fminf(fmaxf(x == x ? x : 0, LOW), LOW + 255) + ROUNDING_BIAS);
}

// Shifts `word` up by two bytes, and fills those with two quantised floats.
template <class T> DEVICE u32 shift_in_quantised(u32 word, float high, float low) {
#if defined(__CUDA_ARCH__) && !defined(FARM_SIMULATOR)
  // From sm_90 on, the assembler makes one instruction of the three. It would fold a ReLU into that
  // too, but with unsigned bytes the card rejects the result. An addition keeps the two apart.
  if constexpr (!IS_SIGNED<T>) high = __fadd_rn(high, 0), low = __fadd_rn(low, 0);
  int a = __float2int_rn(high), b = __float2int_rn(low);
  if constexpr (IS_SIGNED<T>)
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(a), "r"(b));
  else asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(a), "r"(b));
  return word;
#else
  return word << 16 | u32{u8(quantise<T>(high))} << 8 | u8(quantise<T>(low));
#endif
}

template <class T, int N> DEVICE void store_quantised(T* to, const Pack<float, N>& x) {
  static_assert(N % 4 == 0, "it stores whole words");
  Pack<u32, N / 4> words;
  UNROLL for (int i = 0; i < N; i += 4) {
    u32 upper = shift_in_quantised<T>(0, x.v[i + 3], x.v[i + 2]);
    words.v[i / 4] = shift_in_quantised<T>(upper, x.v[i + 1], x.v[i]);
  }
  store_pack(reinterpret_cast<u32*>(to), words);
}

// N neighbouring bytes, held as whole words until one is needed.
template <class T, int N> struct BytePack {
  Pack<u32, N / 4> words;

  DEVICE i32 operator[](int i) const {
#if defined(__CUDA_ARCH__) && !defined(FARM_SIMULATOR)
    // Each digit of the selector chooses a byte. 4 is a zero, and 8 more repeats a byte's sign.
    u32 selector = IS_SIGNED<T> ? 0x8880 + 0x1111 * (i % 4) : 0x4440 + i % 4;
    i32 result;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(words.v[i / 4]), "r"(selector));
    return result;
#else
    return T(words.v[i / 4] >> i % 4 * 8);
#endif
  }
};

template <int N, class T> DEVICE BytePack<T, N> load_bytes(const T* from, bool valid = true) {
  return {load_pack<N / 4>(reinterpret_cast<const u32*>(from), valid)};
}
