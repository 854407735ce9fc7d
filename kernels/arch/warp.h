// Shuffles of any scalar, from the 32-bit ones of an architecture. The whole warp takes part.
#pragma once

namespace isa {

template <class T, class Move> DEVICE T move_words(T value, Move move) {
  static_assert(sizeof(T) <= 8, "a shuffle moves at most 8 bytes");
  union {
    u32 words[2];
    T value;
  } bits = {};
  bits.value = value;
  bits.words[0] = move(bits.words[0]);
  if constexpr (sizeof(T) > 4) bits.words[1] = move(bits.words[1]);
  return bits.value;
}

} // namespace isa

template <class T> DEVICE T shuffle(T value, int lane) {
  return isa::move_words(value, [=](u32 word) { return isa::shuffle_word(word, lane); });
}

template <class T> DEVICE T shuffle_xor(T value, int mask) {
  return isa::move_words(value, [=](u32 word) { return isa::shuffle_xor_word(word, mask); });
}

// One warp's 16 x 16 x K product. An architecture with matrix cores defines it for `half` and
// `bf16`, and specialises it for any other type that they multiply. For `u8` and `i8`, that is the
// type of A. B is then `i8`, and the sums are 32-bit integers that wrap around.
template <class T> struct MmaAtom;

// The atom of a GEMM. An architecture defines a deeper one where that makes its loads 16 bytes
// wide.
template <class T> struct GemmAtom : MmaAtom<T> {};
