// Scalar operations that are the same on every target. This is both C and C++; the target's header
// comes first, for DEVICE and the integer types.
#ifndef KERNELS_SCALAR_H
#define KERNELS_SCALAR_H

#define RESTRICT __restrict__

#define DEFINE_BITCAST(name, From, To)                                                             \
  DEVICE To name(From x) {                                                                         \
    union {                                                                                        \
      From from;                                                                                   \
      To to;                                                                                       \
    } both;                                                                                        \
    both.from = x;                                                                                 \
    return both.to;                                                                                \
  }
DEFINE_BITCAST(f32_bits, float, u32)
DEFINE_BITCAST(bits_f32, u32, float)
DEFINE_BITCAST(f64_bits, double, u64)
DEFINE_BITCAST(bits_f64, u64, double)
DEFINE_BITCAST(f16_bits, half, u16)
DEFINE_BITCAST(bits_f16, u16, half)
DEFINE_BITCAST(bf16_bits, bf16, u16)
DEFINE_BITCAST(bits_bf16, u16, bf16)
#undef DEFINE_BITCAST

// Rounds down. Anything divided by zero is zero, as it is for dimensions.
#ifdef __cplusplus
template <class ix>
#endif
DEVICE ix floor_div(ix a, ix b) {
  if (b == 0) return 0;
  ix q = a / b;
  return q - (q * b != a && (a < 0) != (b < 0));
}

DEVICE i64 whole_power(i64 base, i64 exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  u64 result = 1;
  for (u64 square = (u64)base; exponent; exponent >>= 1, square *= square)
    if (exponent & 1) result *= square;
  return (i64)result;
}

// Moves a partial sum into a total, and leaves in it what the total's rounding lost (Kahan
// summation). An infinite total has no such error, and computing one would give NaN.
#define CARRY_SUM(T, total, partial)                                                               \
  do {                                                                                             \
    T sum_ = (total) + (partial);                                                                  \
    T lost_ = (partial) - (sum_ - (total));                                                        \
    (partial) = lost_ - lost_ == 0 ? lost_ : (T)0;                                                 \
    (total) = sum_;                                                                                \
  } while (0)

DEVICE float bf16_to_float(bf16 x) { return bits_f32((u32)bf16_bits(x) << 16); }

// The bits of the nearest bf16. Ties go to the even one, and a NaN stays one.
DEVICE u32 round_to_bf16(float x) {
  u32 bits = f32_bits(x);
  return (x != x ? bits | 0x400000u : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE bf16 float_to_bf16(float x) {
#if defined(__CUDA_ARCH__) && !defined(FARM_SIMULATOR)
  bf16 y;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
#else
  return bits_bf16((u16)round_to_bf16(x));
#endif
}

// What a float of eight bits or fewer does with its highest codes.
enum Specials {
  LIKE_IEEE,       // The highest exponent holds the infinities and the NaNs.
  NAN_ON_TOP,      // No infinity; all ones is NaN.
  NAN_FOR_MINUS_0, // No infinity and no negative zero, whose code is NaN.
  ALL_FINITE,      // Overflow saturates.
};

DEVICE float decode_small_float(u32 code, int exponents, int digits, int bias, int specials) {
  u32 sign = 1u << (exponents + digits), magnitude = code & (sign - 1);
  u32 exponent = magnitude >> digits, fraction = magnitude & ((1u << digits) - 1);
  u32 bits = exponent ? (exponent + 127 - bias) << 23 | fraction << (23 - digits)
                      : f32_bits((float)fraction * bits_f32((u32)(128 - bias - digits) << 23));
  if (specials == LIKE_IEEE && exponent == (1u << exponents) - 1)
    bits = fraction ? 0x7fc00000u : 0x7f800000u;
  if (specials == NAN_ON_TOP && magnitude == sign - 1) bits = 0x7fc00000u;
  if (specials == NAN_FOR_MINUS_0 && code == sign) bits = 0x7fc00000u;
  return bits_f32(code & sign ? bits | 0x80000000u : bits);
}

// Rounds to the nearest even.
DEVICE u8 encode_small_float(float x, int exponents, int digits, int bias, int specials) {
  u32 top = 1u << (exponents + digits), sign = f32_bits(x) >> 31 ? top : 0;
  u32 bits = f32_bits(x) & 0x7fffffffu, dropped = 23 - digits, code;
  if (bits < (u32)(128 - bias) << 23) {
    code = (u32)rintf(bits_f32(bits) * bits_f32((u32)(126 + bias + digits) << 23));
  } else {
    u32 rounded = (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
    code = rounded - ((u32)(127 - bias) << digits);
  }
  u32 infinity = top - (1u << digits);
  if (specials == LIKE_IEEE && x != x) return (u8)(sign | infinity | 1u << (digits - 1));
  if (specials == NAN_FOR_MINUS_0) return (u8)(code >= top ? top : code ? sign | code : 0);
  if (specials == ALL_FINITE && x != x) return (u8)(sign ^ top);
  u32 highest = specials == LIKE_IEEE ? infinity : top - 1;
  return (u8)(sign | (code < highest ? code : highest));
}

// float8_e8m0fnu: a power of two, with no sign and no zero.
DEVICE float decode_exponent(u32 code) {
  return bits_f32(code == 255 ? 0x7fc00000u : code ? code << 23 : 0x400000u);
}

DEVICE u8 encode_exponent(float x) {
  u32 bits = f32_bits(x);
  if (!(x > 0) || bits >= 0x7f800000u) return 255;
  return (u8)(bits <= 0x400000u ? 0 : (bits + 0x400000u) >> 23);
}

#endif
