// The product of `gemv.h` for 4-bit blocks on NVIDIA's tensor cores.
//
// Decoding a weight for a multiply-add takes three instructions, which is slower than reading it.
// Here one instruction decodes two: it keeps a code in each half of a word, and sets the exponent
// at which that code's lowest bit is worth 1. Each half is then the code plus a power of two. The
// same MMA on ones gives the sum of A, by which that offset and the zero point are taken out.
#pragma once

#include "gpu/gemm/block_gemv.h"

// The weights are the MMA's left operand, so its 16 rows are columns of B, and its 8 columns are
// rows of A. The four lanes of a group hold four neighbouring words, which must be of one block.
template <class Tile, class B> struct MmaPackedProduct {
  typedef float Sum;
  typedef typename B::Element T;
  typedef isa::Floats<4> Accumulators;
  static constexpr int RUN = 8, OWN = Tile::COLUMNS / 8, STEP = Tile::WARPS * 4 * RUN;
  static constexpr int DEPTH = loads_in_flight((B::K + STEP - 1) / STEP, OWN == 2 ? 12 : 8);
  // The rows of A whose results a lane holds. With one row, all eight columns of the MMA are alike.
  static constexpr int HELD = Tile::ROWS == 1 ? 1 : 2;
  static_assert(B::PER_WORD == RUN && (Tile::ROWS == 1 || Tile::ROWS == 8));
  B b;
  typename B::template Codes<RUN, OWN> codes[DEPTH];

  static DEVICE int group() { return (u32)thread_index() % WARP_SIZE / 4; }
  static DEVICE int in_group() { return (u32)thread_index() % 4; }
  static DEVICE int first() { return ((u32)thread_index() / WARP_SIZE * 4 + in_group()) * RUN; }

  DEVICE MmaPackedProduct(const Tile& tile, const B& b) : b(b) {
    UNROLL for (int d = 0; d < DEPTH; d++)
      codes[d] = b.template load<RUN, OWN>(tile.column + group() * OWN, first() + d * STEP);
  }

  template <class A> DEVICE void multiply(const Tile& tile, const A& a, int product) {
    float sums[HELD][OWN] = {};
    ROLLED for (int start = 0; start < B::K; start += DEPTH * STEP) {
      Pack<T, RUN> x[DEPTH];
      UNROLL for (int d = 0; d < DEPTH; d++)
        x[d] = tile.load(a, tile.row + group() % Tile::ROWS, tile.m,
                         u32(start + first() + d * STEP) / RUN);
      UNROLL for (int d = 0; d < DEPTH; d++) {
        add_block(x[d], codes[d], sums);
        if constexpr (DEPTH * STEP < B::K)
          codes[d] = b.template load<RUN, OWN>(tile.column + group() * OWN,
                                               start + first() + (d + DEPTH) * STEP);
      }
    }
    float* partial = Tile::template partial_sums<float>(product) + group() * OWN;
    UNROLL for (int i = 0; i < HELD; i++) {
      UNROLL for (int j = 0; j < OWN; j++)
        if (int row = in_group() * 2 + i; row < Tile::ROWS)
          partial[row * Tile::COLUMNS + j] = sums[i][j];
    }
  }

private:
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

  // Elements `i` and `i + 4` of a chunk of A.
  static DEVICE u32 pair_of_elements(const isa::Words<4>& x, int i) {
    u32 low = x.v[i / 2], high = x.v[i / 2 + 2];
    return isa::permute_bytes(low, high, i % 2 ? 0x7632 : 0x5410);
  }

  template <class Codes>
  static DEVICE void add_block(const Pack<T, RUN>& chunk, const Codes& run,
                               float (&sums)[HELD][OWN]) {
    union {
      Pack<T, RUN> elements;
      isa::Words<4> words;
    } x = {chunk};
    constexpr u32 ONES = power_of_two(0);
    Accumulators totals[2], products[OWN / 2] = {};
    UNROLL for (int odd = 0; odd < 2; odd++) {
      isa::Words<2> right = {{pair_of_elements(x.words, odd), pair_of_elements(x.words, odd + 2)}};
      totals[odd] = isa::mma_m16n8k16<T>({{ONES, ONES, ONES, ONES}}, right, {});
      UNROLL for (int j = 0; j < OWN / 2; j++) {
        u32 upper = run.words[0].v[2 * j], lower = run.words[0].v[2 * j + 1];
        isa::Words<4> left = {{pair_of_codes(upper, odd), pair_of_codes(lower, odd),
                               pair_of_codes(upper, odd + 2), pair_of_codes(lower, odd + 2)}};
        products[j] = isa::mma_m16n8k16<T>(left, right, products[j]);
      }
    }
    UNROLL for (int i = 0; i < HELD; i++) {
      float even = totals[0].v[i], odd = totals[1].v[i];
      float offset = even * ((1 << MANTISSA) + B::ZERO) + //
                     odd * ((1 << (MANTISSA - ODD_BIT)) + B::ZERO);
      UNROLL for (int j = 0; j < OWN; j++) {
        float sum = products[j / 2].v[j % 2 * 2 + i] - offset;
        if constexpr (B::Zeros::ARE_STORED) sum -= run.zero(j) * (even + odd);
        sums[i][j] += sum * run.scale(j);
      }
    }
  }
};
