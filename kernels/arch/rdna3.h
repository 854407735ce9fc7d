// AMD RDNA 3: waves of 32, and WMMA.
#pragma once

constexpr int WARP_SIZE = 32;

#include "arch/amd.h"

// Both halves of the wave hold each operand whole. One gets the result's even rows, one the odd.
template <class T> struct MmaAtom {
  static constexpr int K = 16;
  static constexpr int COUNT = 8;
  using A = isa::Words<8>;
  using B = isa::Words<8>;
  using C = isa::Floats<COUNT>;

  template <class At> static DEVICE A load_a(At at, int lane) {
    auto low = isa::lds_read<isa::Words<4>>(at(lane & 15, 0));
    auto high = isa::lds_read<isa::Words<4>>(at(lane & 15, 8));
    return {{low.v[0], low.v[1], low.v[2], low.v[3], high.v[0], high.v[1], high.v[2], high.v[3]}};
  }
  template <class At> static DEVICE B load_b(At at, int lane) { return load_a(at, lane); }

  static DEVICE void multiply_add(C& c, const A& a, const B& b) {
    c = isa::wmma_f32_16x16x16_gfx11<T>(a, b, c);
  }

  static DEVICE int row(int lane, int i) { return 2 * i + (lane >> 4); }
  static DEVICE int column(int lane, int) { return lane & 15; }
};

template <class T> struct ByteAtom : MmaAtom<half> {
  using A = isa::Words<4>;
  using B = isa::Words<4>;
  using C = isa::Words<COUNT>;

  template <class At> static DEVICE A load_a(At at, int lane) {
    return isa::lds_read<A>(at(lane & 15, 0));
  }
  template <class At> static DEVICE B load_b(At at, int lane) { return load_a(at, lane); }

  static DEVICE void multiply_add(C& c, const A& a, const B& b) {
    c = isa::wmma_i32_16x16x16_gfx11<T>(a, b, c);
  }
};
template <> struct GemmAtom<u8> : ByteAtom<u8> {};
template <> struct GemmAtom<i8> : ByteAtom<i8> {};
