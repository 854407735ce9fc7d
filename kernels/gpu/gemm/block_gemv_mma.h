// The product of `gemv.h` for 4-bit blocks on NVIDIA's tensor cores.
//
// Decoding a weight for a multiply-add takes three instructions, which is slower than reading it.
// Here one instruction decodes two: it keeps a code in each half of a word, and sets the exponent
// at which that code's lowest bit is worth 1. Each half is then the code plus a power of two. The
// sums start from a product of A with constants, which cancels that offset and the zero point.
#pragma once

#include "gpu/gemm/block_operand.h"
#include "gpu/gemm/gemv.h"

// DEPTH elements of K in shared memory: a tile's codes, a scale and a zero point for every 32 of
// them, and the rows of A unless a prologue has left them elsewhere.
//
// The weights wait here and not in registers. So a block needs few registers, and the blocks of
// several kernels fit a multiprocessor together: the later ones load while the first one runs.
template <class Tile, class B, int DEPTH> struct PackedStage {
  typedef typename B::Scale Scale;
  typedef typename B::Zeros::Stored Zero;
  typedef typename B::Element T;
  static constexpr int COLUMNS = Tile::COLUMNS, WORDS = DEPTH / 8, STEPS = DEPTH / 32;
  // The padding puts neighbouring rows of A in different banks.
  static constexpr int PITCH = DEPTH + 32;
  static constexpr int SCALES_START = WORDS * COLUMNS * 4;
  static constexpr int ZEROS_START = SCALES_START + STEPS * COLUMNS * sizeof(Scale);
  static constexpr int A_START =
      ZEROS_START + B::Zeros::ARE_STORED * STEPS * COLUMNS * sizeof(Zero);
  static constexpr int BYTES = A_START + !Tile::HAS_PROLOGUE * Tile::ROWS * PITCH * sizeof(T);
  char* start;

  // The swizzle spreads four neighbouring rows over the banks.
  DEVICE u32* words(u32 row, u32 column) const {
    return reinterpret_cast<u32*>(start) + row * COLUMNS + (column ^ row % 4 * COLUMNS / 32 * 8);
  }
  DEVICE Scale* scales(u32 step) const {
    return reinterpret_cast<Scale*>(start + SCALES_START) + step * COLUMNS;
  }
  DEVICE Zero* zeros(u32 step) const {
    return reinterpret_cast<Zero*>(start + ZEROS_START) + step * COLUMNS;
  }
  DEVICE T* row_of_a(u32 row) const { return reinterpret_cast<T*>(start + A_START) + row * PITCH; }

  // These start to copy the elements from `first` on. Those past the end of K are zeros.
  template <bool IS_PACED = false>
  DEVICE void fetch_weights(const Tile& tile, const B& b, u32 first) const {
    for_each_chunk<Tile::THREADS, WORDS, COLUMNS, u32>([&](u32 row, u32 column) {
      u32 word = first / 8 + row, from = B::place(tile.column + column, word, B::WORDS);
      copy16(words(row, column), b.words + from, word < B::WORDS);
      if (IS_PACED) copy_commit(), copy_wait<0>();
    });
    auto fetch_for_steps = [&](auto* to, auto* from) {
      for_each_chunk<Tile::THREADS, STEPS, COLUMNS, decltype(*from)>([&](u32 step, u32 column) {
        u32 k = first + step * 32, place = B::place(tile.column + column, k / B::BLOCK, B::BLOCKS);
        copy16(to + step * COLUMNS + column, from + place, k < B::K);
      });
    };
    fetch_for_steps(scales(0), b.scales);
    if constexpr (B::Zeros::ARE_STORED) fetch_for_steps(zeros(0), b.zeros);
  }

  template <class A> DEVICE void fetch_a(const Tile& tile, const A& a, u32 first) const {
    if constexpr (!Tile::HAS_PROLOGUE)
      for_each_chunk<Tile::THREADS, Tile::ROWS, DEPTH, T>([&](u32 row, u32 k) {
        auto from = a.of_row(0, smaller(tile.row + row, tile.m - 1)).offset;
        from += a.of_chunk((first + k) / 8).offset;
        copy16(row_of_a(row) + k, a.data + from, first + k < B::K);
      });
  }
};

// The weights are the MMA's left operand, so its 16 rows are columns of B. A step is 32 elements of
// K, which have one scale, and of which each of a group's four lanes holds a word.
//
// The MMA's 8 columns are rows of A. With one row, they are 8 steps of that row instead, of which
// each product keeps its own. So a warp loads and prepares A only once in such a round of steps.
//
// It has the shared memory from START to END: one stage if that holds all of K, and else two.
//
// A kernel that starts early has time to spare, and a burst of its copies would delay the loads for
// which the running kernel is waiting. If it IS_PACED, each thread has one copy in flight.
template <class Tile, class B, int DEPTH, int START, int END, bool IS_PACED>
struct MmaPackedProduct {
  typedef float Sum;
  typedef typename B::Element T;
  typedef isa::Floats<4> Accumulators;
  typedef PackedStage<Tile, B, DEPTH> Stage;
  static constexpr u32 ROWS = Tile::ROWS, OWN = Tile::COLUMNS / 8, STAGES = DEPTH < B::K ? 2 : 1;
  static constexpr u32 STEPS_IN_ROUND = 8 / ROWS, ROUNDS = Stage::STEPS / STEPS_IN_ROUND;
  static_assert(B::PER_WORD == 8 && (ROWS == 1 || ROWS == 8));
  static_assert(Stage::STEPS % STEPS_IN_ROUND == 0 && START + STAGES * Stage::BYTES == END);

  DEVICE MmaPackedProduct(const Tile& tile, const B& b) : b_(b) {
    UNROLL for (int i = 0; i < STAGES; i++)
      stage(i).template fetch_weights<IS_PACED>(tile, b, i * DEPTH);
  }

  template <class A> DEVICE void multiply(const Tile& tile, const A& a, int product) {
    UNROLL for (int i = 0; i < STAGES; i++)
      stage(i).fetch_a(tile, a, i * DEPTH);
    UNROLL for (int i = 0; i < STAGES; i++)
      copy_commit();
    Sums sums = {};
    ROLLED for (u32 i = 0; i * DEPTH < B::K; i++) {
      copy_wait<STAGES - 1>();
      barrier();
      UNROLL for (u32 first = 0; first < ROUNDS; first += Tile::WARPS)
        if (u32 round = first + thread() / WARP_SIZE; round < ROUNDS)
          add_round(stage(i), round * STEPS_IN_ROUND, chunk_of_a(a, i, round), sums);
      if (u32 next = (i + STAGES) * DEPTH; next < B::K) {
        barrier();
        stage(i).fetch_weights(tile, b_, next);
        stage(i).fetch_a(tile, a, next);
      }
      if (STAGES > 1) copy_commit();
    }
    store(sums, Tile::template partial_sums<float>(product) + group() * OWN);
  }

private:
  // For the lane's two columns of the MMA, and its columns of B.
  typedef float Sums[2][OWN];
  B b_;

  static DEVICE Stage stage(u32 i) { return {shared_memory() + START + i % STAGES * Stage::BYTES}; }

  // The remainder tells the compiler the range, from which it proves most rounds to be whole.
  static DEVICE u32 thread() { return (u32)thread_index() % Tile::THREADS; }
  static DEVICE u32 group() { return thread() % WARP_SIZE / 4; }
  static DEVICE u32 in_group() { return thread() % 4; }

  // The lane's eight elements in a round of stage `i`. Its group is a column of the MMA.
  template <class A> static DEVICE Pack<u32, 4> chunk_of_a(const A& a, u32 i, u32 round) {
    u32 in_stage = (round * STEPS_IN_ROUND + group() / ROWS) * 32 + in_group() * 8;
    u32 k = i * DEPTH + in_stage;
    const T* from = Tile::HAS_PROLOGUE ? a.data + (a.of_row(0, 0).offset + a.of_chunk(k / 8).offset)
                                       : stage(i).row_of_a(group() % ROWS) + in_stage;
    bool is_stored = !Tile::HAS_PROLOGUE || B::K % DEPTH == 0 || k < B::K;
    return load_pack<4>(reinterpret_cast<const u32*>(from), is_stored);
  }

  static DEVICE void store(const Sums& sums, float* partial) {
    UNROLL for (u32 j = 0; j < OWN; j++) {
      if constexpr (ROWS == 1) {
        float total =
            all_reduce<4>(sums[0][j] + sums[1][j], [](float x, float y) { return x + y; });
        if (in_group() == 0) partial[j] = total;
      } else {
        UNROLL for (u32 e = 0; e < 2; e++)
          partial[(in_group() * 2 + e) * Tile::COLUMNS + j] = sums[e][j];
      }
    }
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

  static DEVICE void add_round(Stage from, u32 first_step, const Pack<u32, 4>& x, Sums& sums) {
    isa::Words<2> right[2];
    Accumulators start = {}, totals = {};
    UNROLL for (int odd = 0; odd < 2; odd++) {
      right[odd] = {{pair_of_elements(x, odd), pair_of_elements(x, odd + 2)}};
      start = add_multiple(minus_offset(odd), right[odd], start);
      if constexpr (B::Zeros::ARE_STORED)
        totals = add_multiple(power_of_two(0), right[odd], totals);
    }
    u32 column = group() * OWN;
    Sums kept = {};
    // Unrolled further, the loads would need more registers than a thread has.
    _Pragma("unroll 4") for (u32 step = 0; step < STEPS_IN_ROUND; step++) {
      auto words = load_pack<OWN>(from.words((first_step + step) * 4 + in_group(), column));
      UNROLL for (u32 j = 0; j < OWN; j += 2) {
        Accumulators products = start;
        UNROLL for (int odd = 0; odd < 2; odd++) {
          u32 upper = words.v[j], lower = words.v[j + 1];
          isa::Words<4> left = {{pair_of_codes(upper, odd), pair_of_codes(lower, odd),
                                 pair_of_codes(upper, odd + 2), pair_of_codes(lower, odd + 2)}};
          products = isa::mma_m16n8k16<T>(left, right[odd], products);
        }
        UNROLL for (u32 i = 0; i < 4; i++)
          if (ROWS > 1 || (step % 2 == i % 2 && step / 2 == in_group()))
            kept[i % 2][j + i / 2] = products.v[i];
      }
    }
    UNROLL for (u32 e = 0; e < 2; e++) {
      u32 step = first_step + (in_group() * 2 + e) / ROWS;
      auto scales = load_pack<OWN>(from.scales(step) + column);
      auto zeros = load_pack<OWN>(from.zeros(step) + column, B::Zeros::ARE_STORED);
      UNROLL for (u32 j = 0; j < OWN; j++) {
        if constexpr (B::Zeros::ARE_STORED) kept[e][j] -= widen(zeros.v[j]) * totals.v[e];
        sums[e][j] += kept[e][j] * widen(scales.v[j]);
      }
    }
  }
};
