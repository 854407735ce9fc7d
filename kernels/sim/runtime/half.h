// IEEE binary16, for compilers that have no _Float16.
#pragma once

#include <cmath>

#include "sim/interface.h"

namespace sim {

static float decode_half(u16 bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float magnitude = exponent == 31  ? (fraction ? NAN : INFINITY)
                    : exponent == 0 ? std::ldexp(float(fraction), -24)
                                    : std::ldexp(float(1024 + fraction), exponent - 25);
  return bits >> 15 ? -magnitude : magnitude;
}

static const struct HalfTable {
  float values[1 << 16];
  HalfTable() {
    for (int bits = 0; bits < 1 << 16; bits++)
      values[bits] = decode_half(bits);
  }
} HALVES;

float half_to_float(u16 bits) { return HALVES.values[bits]; }

static float decode_operand(u16 bits, bool is_bf16) {
  return is_bf16 ? __builtin_bit_cast(float, u32{bits} << 16) : HALVES.values[bits];
}

u16 float_to_half(float value) {
  u32 bits = __builtin_bit_cast(u32, value);
  u16 sign = bits >> 16 & 0x8000;
  float magnitude = std::fabs(value);
  if (std::isnan(value)) return sign | 0x7e00;
  if (magnitude >= 65520) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | static_cast<u16>(std::rint(magnitude * 0x1p24f));
  // Change the exponent's bias, and round 13 bits away to even. A carry raises the exponent.
  bits = (bits & 0x7fffffff) - ((127 - 15) << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

} // namespace sim
