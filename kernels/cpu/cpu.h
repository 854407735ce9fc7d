// What every CPU kernel starts from. The functions are free of branches and calls, so that a loop
// which uses them still vectorises.
#ifndef KERNELS_CPU_H
#define KERNELS_CPU_H

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef __INT64_TYPE__ i64;
typedef __UINT64_TYPE__ u64;
typedef i64 ix;
typedef u64 ux;
typedef u16 half;
typedef u16 bf16;

#define DEVICE static inline __attribute__((always_inline, unused))
#define UNROLL _Pragma("GCC unroll 8")
#define SIMD _Pragma("omp simd")

// No system header is parsed: that would be much of a small model's compile time.
#include "arch/math_names.h"
#define DECLARE_UNARY(name)                                                                        \
  double name(double);                                                                             \
  float name##f(float);
#define DECLARE_BINARY(name)                                                                       \
  double name(double, double);                                                                     \
  float name##f(float, float);
FARM_UNARY_MATH(DECLARE_UNARY)
FARM_BINARY_MATH(DECLARE_BINARY)

#include "scalar.h"

// What a run reads where it lies in padding. Being weak keeps it out of the library's file.
u64 ZEROS[8192] __attribute__((aligned(64), weak, visibility("hidden")));

DEVICE ix smaller(ix a, ix b) { return a < b ? a : b; }

// These choose with masks. A chain of `?:` is rearranged into jumps that no longer vectorise.
DEVICE i32 pick_i32(i32 condition, i32 chosen, i32 otherwise) {
  return (chosen & -condition) | (otherwise & ~-condition);
}

DEVICE float pick_f32(i32 condition, float chosen, float otherwise) {
  return bits_f32((u32)pick_i32(condition, (i32)f32_bits(chosen), (i32)f32_bits(otherwise)));
}

// Either operand's NaN is kept. A clamp's constant bound is `b`, whose test then folds away.
DEVICE float max_f32(float a, float b) { return pick_f32((a <= b) | (b != b), b, a); }
DEVICE float min_f32(float a, float b) { return pick_f32((a >= b) | (b != b), b, a); }

DEVICE float half_to_float(half x) {
  u32 magnitude = (u32)(x & 0x7fff) << 13, bits = magnitude + (112u << 23);
  // A subnormal is normalised by a subtraction, because arithmetic on one would be slow.
  u32 small = f32_bits(bits_f32(bits + (1u << 23)) - 0x1p-14f);
  bits = magnitude < (1u << 23) ? small : bits;
  bits = magnitude >= (31u << 23) ? bits + (112u << 23) : bits;
  return bits_f32(bits | (u32)(x & 0x8000) << 16);
}

DEVICE half float_to_half(float x) {
  u32 bits = f32_bits(x), magnitude = bits & 0x7fffffffu;
  u32 code = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Next to 0.5, a float's last digit is worth what a subnormal half's is.
  u32 small = f32_bits(bits_f32(magnitude) + 0.5f) - f32_bits(0.5f);
  code = magnitude < (113u << 23) ? small : code;
  code = magnitude >= (143u << 23) ? 0x7c00 : code;
  code = magnitude > 0x7f800000u ? 0x7e00 : code;
  return (half)(code | (bits >> 16 & 0x8000));
}

#include "cpu/vectors.h"

// exp(x) is (1 + r * series) * 2**n, where n is x / ln 2, rounded, and r is what that leaves of x.
struct Exponential {
  float r, series;
  u32 n; // in its low bits
};

DEVICE struct Exponential split_exp(float x) {
  const float shifter = 0x1.8p23f;
  float shifted = x * 1.44269504f + shifter, n = shifted - shifter;
  float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  float series = 1.0f / 5040;
  series = series * r + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  return (struct Exponential){r, series * r + 1.0f, f32_bits(shifted)};
}

// Within 2 ulp. Results under about 2e-38 are zero.
DEVICE float exp_f32(float x) {
  struct Exponential e = split_exp(x > 89.0f ? 89.0f : x < -86.6f ? -86.6f : x);
  // 2**(n - 1) is a float even where 2**n is not.
  float result = (e.series * e.r + 1.0f) * bits_f32((e.n + 126) << 23) * 2.0f;
  return x < -86.6f ? 0.0f : result;
}

// Within 3 ulp. It is t / (t + 2) for t = exp(2x) - 1, which near zero is the series without its 1.
DEVICE float tanh_f32(float x) {
  float a = fabsf(x);
  struct Exponential e = split_exp(2.0f * pick_f32(a > 10.0f, 10.0f, a));
  float power = bits_f32((e.n + 127) << 23), t = e.series * e.r * power + (power - 1.0f);
  return copysignf(t / (t + 2.0f), x);
}

// The Taylor series near zero, and Abramowitz and Stegun's formula 7.1.26 elsewhere.
DEVICE float erf_f32(float x) {
  float a = fabsf(x), s = a * a, t = 1.0f / (1.0f + 0.3275911f * a);
  float near = -1.0f / 3 + s * (0.1f + s * (-1.0f / 42 + s * (1.0f / 216 - s * (1.0f / 1320))));
  near = 1.12837917f * (a + a * s * near);
  float far = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
  far = 1.0f - t * (0.254829592f + t * (-0.284496736f + t * far)) * exp_f32(-s);
  return copysignf(a < 0.5f ? near : far, x);
}

DEVICE float sigmoid_f32(float x) { return 1.0f / (1.0f + exp_f32(-x)); }

// Integers in the order of floats, with NaN at the given end. A loop's maximum over these
// vectorises and keeps a NaN, which one over floats does not.
DEVICE i32 rank_of(float x, i32 nan) {
  i32 bits = (i32)f32_bits(x);
  return x != x ? nan : bits ^ (i32)((u32)(bits >> 31) >> 1);
}

DEVICE float of_rank(i32 rank) { return bits_f32((u32)rank ^ ((u32)(rank >> 31) >> 1)); }

#endif
