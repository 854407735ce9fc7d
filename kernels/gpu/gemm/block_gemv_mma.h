// The product of `gemv.h` for 4-bit blocks on NVIDIA's tensor cores.
//
// Decoding a weight for a multiply-add takes three instructions, which is slower than reading it.
// Here one instruction decodes two: it keeps a code in each half of a word, and sets the exponent
// at which that code's lowest bit is worth 1. Each half is then the code plus a power of two. The
// sums start from a product of A with constants, which cancels that offset and the zero point.
#pragma once

#include "gpu/gemm/block_operand.h"
#include "gpu/gemm/gemv.h"

// N elements that stay in whole registers until one is used. Of a `Pack`, the compiler gives each
// 16-bit element a register of its own as soon as it is loaded.
template <class T, int N> struct InWords {
  typedef typename Word<sizeof(T) * N>::Type Raw;
  Raw raw;

  DEVICE void load(const T* from) { raw = *reinterpret_cast<const Raw*>(from); }
  DEVICE float operator[](int i) const {
    union {
      Raw raw;
      T elements[N];
    } both = {raw};
    return widen(both.elements[i]);
  }
};

// The weights are the MMA's left operand, so its 16 rows are columns of B, and its 8 columns are
// rows of A. The four lanes of a group hold four neighbouring words, which must be of one block.
// A lane has the loads of DEPTH such steps in flight.
template <class Tile, class B, int DEPTH> struct MmaPackedProduct {
  typedef float Sum;
  typedef typename B::Element T;
  typedef isa::Floats<4> Accumulators;
  static constexpr int RUN = 8, OWN = Tile::COLUMNS / 8, STEP = Tile::WARPS * 4 * RUN;
  // The rows of A whose results a lane holds. With one row, all eight columns of the MMA are alike.
  static constexpr int HELD = Tile::ROWS == 1 ? 1 : 2;
  static_assert(B::PER_WORD == RUN && (Tile::ROWS == 1 || Tile::ROWS == 8));

  DEVICE MmaPackedProduct(const Tile& tile, const B& b) : b_(b) {
    UNROLL for (int d = 0; d < DEPTH; d++)
      steps_[d] = load(tile, d * STEP);
  }

  template <class A> DEVICE void multiply(const Tile& tile, const A& a, int product) {
    float sums[HELD][OWN] = {};
    auto row = a.of_row(0, smaller(tile.row + group() % Tile::ROWS, tile.m - 1)).offset;
    auto chunk_of_a = [&](u32 start) {
      u32 k = start + first();
      auto chunk = a.data + (row + a.of_chunk(k / RUN).offset);
      return load_pack<4>(reinterpret_cast<const u32*>(chunk), k < B::K);
    };
    ROLLED for (u32 start = 0; start < B::K; start += DEPTH * STEP) {
      // The assembler would move each load from global memory down to its use, so that their
      // latencies add up. It cannot move them past a barrier.
      Pack<u32, 4> x[DEPTH];
      if constexpr (!Tile::HAS_PROLOGUE) {
        UNROLL for (int d = 0; d < DEPTH; d++)
          x[d] = chunk_of_a(start + d * STEP);
        barrier();
      }
      UNROLL for (int d = 0; d < DEPTH; d++) {
        add_block(Tile::HAS_PROLOGUE ? chunk_of_a(start + d * STEP) : x[d], steps_[d], sums);
        if constexpr (DEPTH * STEP < B::K) steps_[d] = load(tile, start + (d + DEPTH) * STEP);
      }
    }
    float* partial = Tile::template partial_sums<float>(product) + group() * OWN;
    UNROLL for (int i = 0; i < HELD; i++) {
      UNROLL for (int j = 0; j < OWN; j++)
        if (u32 held = in_group() * 2 + i; held < Tile::ROWS)
          partial[held * Tile::COLUMNS + j] = sums[i][j];
    }
  }

private:
  // What a lane loads of one block, for each of its columns.
  struct Step {
    Pack<u32, OWN> words;
    InWords<typename B::Scale, OWN> scales;
    InWords<typename B::Zeros::Stored, OWN> zeros;
  };
  B b_;
  Step steps_[DEPTH];

  // The remainder tells the compiler the range, from which it proves most steps to be inside K.
  static DEVICE u32 thread() { return (u32)thread_index() % Tile::THREADS; }
  static DEVICE u32 group() { return thread() % WARP_SIZE / 4; }
  static DEVICE u32 in_group() { return thread() % 4; }
  static DEVICE u32 first() { return (thread() / WARP_SIZE * 4 + in_group()) * RUN; }

  // Past the end of K it repeats the last word, which is multiplied by zeros.
  DEVICE Step load(const Tile& tile, u32 start) const {
    u32 column = tile.column + group() * OWN, k = smaller(start + first(), B::K - RUN);
    u32 block = B::place(column, k / B::BLOCK, B::BLOCKS);
    Step step;
    step.words = load_pack<OWN>(b_.words + B::place(column, k / RUN, B::WORDS));
    step.scales.load(b_.scales + block);
    if constexpr (B::Zeros::ARE_STORED) step.zeros.load(b_.zeros + block);
    return step;
  }

  // fp16 has the digits to leave an odd code where it is, four bits up. bf16 has to shift it down.
  static constexpr int MANTISSA = IS_BF16<T> ? 7 : 10, BIAS = IS_BF16<T> ? 127 : 15;
  static constexpr int ODD_BIT = IS_BF16<T> ? 0 : 4;

  static DEVICE constexpr u32 twice(u32 bits) { return bits | bits << 16; }
  static DEVICE constexpr u32 power_of_two(int exponent) {
    return twice((BIAS + exponent) << MANTISSA);
  }

  // Codes `i` and `i + 4` of a word, each plus 2**(MANTISSA - bit).
  static DEVICE u32 pair_of_codes(u32 word, int i) {
    int bit = i % 2 * ODD_BIT;
    return isa::and_or(word >> (4 * i - bit), twice(15 << bit), power_of_two(MANTISSA - bit));
  }

  // In both halves, the negative of what `pair_of_codes` gives for the zero point.
  static DEVICE constexpr u32 minus_offset(int i) {
    int bit = i % 2 * ODD_BIT;
    return twice(0x8000 | B::ZERO << bit) | power_of_two(MANTISSA - bit);
  }

  // Elements `i` and `i + 4` of a chunk of A.
  static DEVICE u32 pair_of_elements(const Pack<u32, 4>& x, int i) {
    u32 low = x.v[i / 2], high = x.v[i / 2 + 2];
    return isa::permute_bytes(low, high, i % 2 ? 0x7632 : 0x5410);
  }

  // Adds to `sums` each row's elements of A, times a number that stands in both halves of `factor`.
  static DEVICE Accumulators add_multiple(u32 factor, isa::Words<2> x, Accumulators sums) {
    return isa::mma_m16n8k16<T>({{factor, factor, factor, factor}}, x, sums);
  }

  static DEVICE void add_block(const Pack<u32, 4>& x, const Step& step, float (&sums)[HELD][OWN]) {
    isa::Words<2> right[2];
    Accumulators start = {}, totals = {};
    UNROLL for (int odd = 0; odd < 2; odd++) {
      right[odd] = {{pair_of_elements(x, odd), pair_of_elements(x, odd + 2)}};
      start = add_multiple(minus_offset(odd), right[odd], start);
      if constexpr (B::Zeros::ARE_STORED)
        totals = add_multiple(power_of_two(0), right[odd], totals);
    }
    UNROLL for (int j = 0; j < OWN; j += 2) {
      u32 upper = step.words.v[j], lower = step.words.v[j + 1];
      Accumulators products = start;
      UNROLL for (int odd = 0; odd < 2; odd++) {
        isa::Words<4> left = {{pair_of_codes(upper, odd), pair_of_codes(lower, odd),
                               pair_of_codes(upper, odd + 2), pair_of_codes(lower, odd + 2)}};
        products = isa::mma_m16n8k16<T>(left, right[odd], products);
      }
      UNROLL for (int e = 0; e < 2 * HELD; e++) {
        int row = e % HELD, down = e / HELD;
        float sum = products.v[2 * down + row];
        if constexpr (B::Zeros::ARE_STORED) sum -= step.zeros[j + down] * totals.v[row];
        sums[row][j + down] += sum * step.scales[j + down];
      }
    }
  }
};
