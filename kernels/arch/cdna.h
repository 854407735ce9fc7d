// AMD CDNA 1 to 4: waves of 64, and MFMA.
#pragma once

constexpr int WARP_SIZE = 64;

#include "arch/amd.h"

namespace isa {

// Each quarter of the wave holds a quarter of an operand's k, and four rows of the result.
template <class Operand, int K_ = 16> struct Mfma {
  static constexpr int K = K_;
  static constexpr int COUNT = 4;
  using A = Operand;
  using B = Operand;
  using C = Floats<COUNT>;

  template <class At> static DEVICE A load_a(At at, int lane) {
    return lds_read<A>(at(lane & 15, (lane >> 4) * (K / 4)));
  }
  template <class At> static DEVICE B load_b(At at, int lane) { return load_a(at, lane); }

  static DEVICE int row(int lane, int i) { return (lane >> 4) * 4 + i; }
  static DEVICE int column(int lane, int) { return lane & 15; }
};

} // namespace isa

template <class T> struct MmaAtom : isa::Mfma<isa::Words<2>> {
  static DEVICE void multiply_add(C& c, const A& a, const B& b) {
    c = isa::mfma_f32_16x16x16<T>(a, b, c);
  }
};

// Two instructions along K, so that a lane reads its eight halves at once. That permutes k alike in
// A and B, which leaves the product as it is.
template <class T> struct DeepAtom : isa::Mfma<isa::Words<4>, 32> {
  static DEVICE void multiply_add(C& c, const A& a, const B& b) {
    c = isa::mfma_f32_16x16x16<T>({{a.v[0], a.v[1]}}, {{b.v[0], b.v[1]}}, c);
    c = isa::mfma_f32_16x16x16<T>({{a.v[2], a.v[3]}}, {{b.v[2], b.v[3]}}, c);
  }
};
template <> struct GemmAtom<half> : DeepAtom<half> {};
template <> struct GemmAtom<bf16> : DeepAtom<bf16> {};

// The instruction takes one k from each quarter, so step i sums over k = i, i + 4, i + 8, i + 12.
template <> struct MmaAtom<float> : isa::Mfma<isa::Floats<4>> {
  static DEVICE void multiply_add(C& c, const A& a, const B& b) {
    UNROLL for (int i = 0; i < 4; i++)
      c = isa::mfma_f32_16x16x4_f32(a.v[i], b.v[i], c);
  }
};

// A lane reads 16 bytes at once, as in `DeepAtom`. CDNA has no instruction for unsigned bytes.
template <> struct GemmAtom<i8> : isa::Mfma<isa::Words<4>, 64> {
  using C = isa::Words<COUNT>;

  static DEVICE void multiply_add(C& c, const A& a, const B& b) {
#if defined(__gfx908__) || defined(__gfx90a__)
    UNROLL for (int i = 0; i < 4; i++)
      c = isa::mfma_i32_16x16x16_i8({{ a.v[i] }}, {{ b.v[i] }}, c);
#else
    c = isa::mfma_i32_16x16x32_i8({{a.v[0], a.v[1]}}, {{b.v[0], b.v[1]}}, c);
    c = isa::mfma_i32_16x16x32_i8({{a.v[2], a.v[3]}}, {{b.v[2], b.v[3]}}, c);
#endif
  }
};
