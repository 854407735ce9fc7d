// AMD RDNA 4: waves of 32, and WMMA without RDNA 3's duplicated operands.
#pragma once

constexpr int WARP_SIZE = 32;

#include "arch/amd.h"

// Each half of the wave holds eight k of an operand, and eight rows of the result.
template <class T> struct MmaAtom {
  static constexpr int K = 16;
  static constexpr int COUNT = 8;
  using A = isa::Words<4>;
  using B = isa::Words<4>;
  using C = isa::Floats<COUNT>;

  // The instruction numbers a lane's k in two runs of four. Reading one run of eight permutes k
  // alike in A and B, which leaves the product as it is.
  template <class At> static DEVICE A load_a(At at, int lane) {
    return isa::lds_read<A>(at(lane & 15, (lane >> 4) * 8));
  }
  template <class At> static DEVICE B load_b(At at, int lane) { return load_a(at, lane); }

  static DEVICE void multiply_add(C& c, const A& a, const B& b) {
    c = isa::wmma_f32_16x16x16_gfx12<T>(a, b, c);
  }

  static DEVICE int row(int lane, int i) { return (lane >> 4) * 8 + i; }
  static DEVICE int column(int lane, int) { return lane & 15; }
};

// Two instructions along K, so that a lane reads 16 bytes at once. That too permutes k alike in
// A and B.
template <class T> struct ByteAtom : MmaAtom<half> {
  static constexpr int K = 32;
  using C = isa::Words<COUNT>;

  template <class At> static DEVICE A load_a(At at, int lane) {
    return isa::lds_read<A>(at(lane & 15, (lane >> 4) * 16));
  }
  template <class At> static DEVICE B load_b(At at, int lane) { return load_a(at, lane); }

  static DEVICE void multiply_add(C& c, const A& a, const B& b) {
    c = isa::wmma_i32_16x16x16_gfx12<T>({{a.v[0], a.v[1]}}, {{b.v[0], b.v[1]}}, c);
    c = isa::wmma_i32_16x16x16_gfx12<T>({{a.v[2], a.v[3]}}, {{b.v[2], b.v[3]}}, c);
  }
};
template <> struct GemmAtom<u8> : ByteAtom<u8> {};
template <> struct GemmAtom<i8> : ByteAtom<i8> {};
