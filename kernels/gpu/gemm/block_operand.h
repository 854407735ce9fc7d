// The operand B as quantised blocks, and the tile loader that decodes it. `BlockDecode` in the IR
// describes the layout: panels of columns, in which a word holds neighbouring elements of K.
#pragma once

#include "gpu/gemm/mma.h"
#include "gpu/gemm/tile_loader.h"

// Stands for the type of the zero points where every block has the same one.
struct SameZero {};
// Stands for it where the third buffer says what each code means.
struct Codebook {};

template <class T> struct ZeroPoints {
  typedef T Stored;
  static constexpr bool ARE_STORED = true, IS_CODEBOOK = false;
};
template <> struct ZeroPoints<SameZero> {
  typedef float Stored;
  static constexpr bool ARE_STORED = false, IS_CODEBOOK = false;
};
template <> struct ZeroPoints<Codebook> {
  typedef float Stored;
  static constexpr bool ARE_STORED = false, IS_CODEBOOK = true;
};

// T is the type in which the GEMM multiplies. ZERO is 0 unless Zero is `SameZero`.
template <class T, int K_, int BITS_, int BLOCK_, int ZERO_, class Scale_, class Zero,
          int PANEL_ = 64>
struct BlockOperand {
  typedef T Element;
  typedef Scale_ Scale;
  typedef ZeroPoints<Zero> Zeros;
  static constexpr int K = K_, BITS = BITS_, BLOCK = BLOCK_, ZERO = ZERO_, PANEL = PANEL_;
  static constexpr int PER_WORD = 32 / BITS;
  static constexpr int WORDS = (K + PER_WORD - 1) / PER_WORD, BLOCKS = (K + BLOCK - 1) / BLOCK;
  template <int PART_K, int PART_BLOCK, int PART_PANEL>
  using Part = BlockOperand<T, PART_K, BITS, PART_BLOCK, ZERO, Scale, Zero, PART_PANEL>;

  const u32* words;
  const Scale* scales;
  const typename Zeros::Stored* zeros;

  // The codes of COUNT neighbouring elements of K, for COLUMNS neighbouring columns. Nothing waits
  // for their loads until they are used.
  template <int COUNT, int COLUMNS> struct Codes {
    static_assert(BLOCK % COUNT == 0 || PER_WORD % COUNT == 0, "they have one scale");
    static constexpr int PARTS = (COUNT + PER_WORD - 1) / PER_WORD;
    Pack<u32, COLUMNS> words[PARTS];
    Pack<Scale, COLUMNS> scales;
    Pack<typename Zeros::Stored, COLUMNS> zeros;

    DEVICE float scale(int column) const { return widen(scales.v[column]); }
    DEVICE float zero(int column) const { return Zeros::ARE_STORED ? widen(zeros.v[column]) : 0; }
  };

  // `k` is a multiple of COUNT. From K on, the scales are zero.
  template <int COUNT, int COLUMNS> DEVICE auto load(u32 column, u32 k) const {
    Codes<COUNT, COLUMNS> codes;
    UNROLL for (u32 part = 0; part < codes.PARTS; part++)
      codes.words[part] = words_at<COLUMNS>(place(column, k / PER_WORD + part, WORDS), k < K);
    if constexpr (COUNT < PER_WORD) {
      UNROLL for (int j = 0; j < COLUMNS; j++)
        codes.words[0].v[j] >>= k % PER_WORD * BITS;
    }
    u32 block = place(column, k / BLOCK, BLOCKS);
    codes.scales = load_pack<COLUMNS>(scales + block, k < K);
    if constexpr (Zeros::ARE_STORED) codes.zeros = load_pack<COLUMNS>(zeros + block, k < K);
    return codes;
  }

  // Element `i` of a column, before its block's zero point and scale. `i` is a constant.
  //
  // Converting an integer is slow. So the code stays where it is, and gets the exponent of a float
  // whose bit in that place is worth 1. A subtraction then removes the float's leading bit.
  template <class Loaded> DEVICE float step(const Loaded& codes, int column, int i) const {
    constexpr u32 MASK = (1u << BITS) - 1;
    u32 word = codes.words[i / PER_WORD].v[column], bit = i % PER_WORD * BITS;
    if constexpr (Zeros::IS_CODEBOOK) return zeros[word >> bit & MASK];
    if (bit >= 16) word >>= 16, bit -= 16;
    return bits_f32((word & MASK << bit) | (127 + 23 - bit) << 23) -
           float((1 << (23 - bit)) + ZERO);
  }

  // Where a column's word, scale or zero point is, in an array of so many rows.
  static DEVICE u32 place(u32 column, u32 row, u32 rows) {
    return (column / PANEL * rows + row) * PANEL + column % PANEL;
  }

private:
  // NVIDIA's compiler would split a pack of two words in shared memory into two loads.
  template <int COUNT> DEVICE Pack<u32, COUNT> words_at(u32 place, bool valid) const {
    if constexpr (COUNT != 2) return load_pack<COUNT>(words + place, valid);
    else {
      u64 both = valid ? *reinterpret_cast<const u64*>(words + place) : 0;
      return {{u32(both), u32(both >> 32)}};
    }
  }
};

// A block's THREADS share out the 16-byte chunks of a matrix. `visit` gets a row and a column.
template <int THREADS, int ROWS, int LENGTH, class Element, class Visit>
DEVICE void for_each_chunk(Visit visit) {
  constexpr u32 CHUNK = 16 / sizeof(Element), ACROSS = LENGTH / CHUNK, COUNT = ROWS * ACROSS;
  UNROLL for (u32 pass = 0; pass < COUNT; pass += THREADS) {
    u32 number = pass + (u32)thread_index() % THREADS;
    if (number < COUNT) visit(number / ACROSS, number % ACROSS * CHUNK);
  }
}

DEVICE void narrow(float& to, float x) { to = x; }
DEVICE void narrow(half& to, float x) { to = float_to_half(x); }
DEVICE void narrow(bf16& to, float x) { to = float_to_bf16(x); }

// `fetch` loads packed codes, and `store` decodes them on their way to shared memory. Neighbouring
// threads take neighbouring columns, because those are neighbours in memory.
template <int ROWS, int ROW_BYTES, int THREADS, class T, int K, int BITS, int BLOCK, int ZERO,
          class Scale, class Zero>
class PrefetchingTileLoader<ROWS, ROW_BYTES, THREADS,
                            BlockOperand<T, K, BITS, BLOCK, ZERO, Scale, Zero>> {
  typedef BlockOperand<T, K, BITS, BLOCK, ZERO, Scale, Zero> Source;
  static constexpr int CHUNK = 16 / sizeof(T), CHUNKS = ROW_BYTES / 16;
  static constexpr int PASSES = (ROWS * CHUNKS + THREADS - 1) / THREADS;
  static_assert(THREADS % ROWS == 0, "a thread keeps its column");

public:
  // Columns past the last repeat it, and their results are dropped.
  DEVICE PrefetchingTileLoader(const Source& source, int, int first, int count)
      : source_(source), column_(smaller(first + row(), count - 1)) {}

  DEVICE void fetch(const Source&, int k_tile, int end) {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      int chunk = k_tile * CHUNKS + slot(pass);
      fetched_[pass] = source_.template load<CHUNK, 1>(column_, chunk < end ? chunk * CHUNK : K);
    }
  }

  template <class Tile> DEVICE void store(Tile tile) const {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const auto& codes = fetched_[pass];
      union {
        isa::Words<4> words;
        T elements[CHUNK];
      } chunk;
      UNROLL for (int i = 0; i < CHUNK; i++)
        narrow(chunk.elements[i], (source_.step(codes, 0, i) - codes.zero(0)) * codes.scale(0));
      if (ROWS * CHUNKS % THREADS == 0 || slot(pass) < CHUNKS)
        store_chunk(tile.at(row(), slot(pass) * CHUNK), chunk.words);
    }
  }

private:
  static DEVICE int row() { return (u32)thread_index() % ROWS; }
  static DEVICE int slot(int pass) { return (u32)thread_index() / ROWS + pass * (THREADS / ROWS); }

  Source source_;
  int column_;
  typename Source::template Codes<CHUNK, 1> fetched_[PASSES];
};
