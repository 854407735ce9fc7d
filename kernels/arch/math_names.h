// C's math functions that a kernel may call, for the toolchains that declare none themselves.
#pragma once

// clang-format off
#define FARM_UNARY_MATH(X) \
  X(sqrt) X(exp) X(exp2) X(expm1) X(log) X(log2) X(log1p) X(erf) \
  X(sin) X(cos) X(tan) X(asin) X(acos) X(atan) \
  X(sinh) X(cosh) X(tanh) X(asinh) X(acosh) X(atanh) \
  X(floor) X(ceil) X(rint) X(round) X(trunc) X(fabs)
#define FARM_BINARY_MATH(X) X(fmod) X(pow) X(fmin) X(fmax) X(copysign) X(atan2)
// clang-format on
