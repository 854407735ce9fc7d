// The types that every GPU kernel has. No system header is included anywhere: parsing them would
// take most of a small kernel's compile time.
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

// Storage only: arithmetic is done in float.
struct half {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

// A matrix instruction has a form for each of the two, with the same layout of its operands.
template <class T> constexpr bool IS_BF16 = false;
template <> inline constexpr bool IS_BF16<bf16> = true;

// An instruction for 8-bit integers has a form for each type of A. Its B is always signed.
template <class T> constexpr bool IS_SIGNED = T(-1) < T(0);

// Single instructions, and what the headers build on them. Kernels use only the global names.
namespace isa {

// Consecutive 32-bit registers of one lane, aligned so that they load in one instruction.
template <class T, int N> struct alignas(N < 4 ? 4 * N : 16) Registers {
  T v[N];
};
template <int N> using Words = Registers<u32, N>;
template <int N> using Floats = Registers<float, N>;

} // namespace isa
