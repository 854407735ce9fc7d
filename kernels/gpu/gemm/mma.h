// The MMA layer: holds an M x N tile of accumulators, and adds products of shared tiles to it.
//
// Every class of this layer has the same members:
//   THREADS              how many threads hold the tile together
//   ASYNCHRONOUS         whether `multiply_add` returns before its products are done
//   fence_tiles()        makes the thread's writes to shared memory visible to the instruction
//   multiply_add<K>()    adds the products over K elements, from `first` on
//   wait<PENDING>()      waits until at most PENDING calls of `multiply_add` are unfinished
//   store<SLICES>()      writes one of SLICES equal runs of the tile's rows to a row-major matrix
#pragma once

#include "gpu/gemm/shared_tile.h"

template <class T> struct AccumulatorOf {
  typedef T Type;
};
template <> struct AccumulatorOf<half> {
  typedef float Type;
};
template <> struct AccumulatorOf<bf16> {
  typedef float Type;
};
// Integer sums wrap around, and only unsigned ones may do so in C++.
template <> struct AccumulatorOf<i32> {
  typedef u32 Type;
};
template <> struct AccumulatorOf<i8> : AccumulatorOf<i32> {};
template <> struct AccumulatorOf<u8> : AccumulatorOf<i32> {};

template <class T> DEVICE T widen(T x) { return x; }
DEVICE float widen(half x) { return half_to_float(x); }
DEVICE float widen(bf16 x) { return bf16_to_float(x); }
DEVICE u32 widen(i32 x) { return x; }

struct SynchronousMma {
  static constexpr int THREADS = WARP_SIZE;
  static constexpr bool ASYNCHRONOUS = false;
  static DEVICE void fence_tiles() {}
  template <int PENDING> DEVICE void wait() {}
};

// A warp on the matrix cores: the architecture's 16 x 16 MMA atom, repeated along M and N.
template <class T, int M, int N> struct WarpMma : SynchronousMma {
  typedef GemmAtom<T> Atom;
  static constexpr int ATOMS_M = M / 16, ATOMS_N = N / 16;
  typename Atom::C accumulators[ATOMS_M][ATOMS_N] = {};

  template <int K, class Tile>
  DEVICE void multiply_add(Tile a_tile, Tile b_tile, int first, int lane) {
    UNROLL for (int step = 0; step < K; step += Atom::K) {
      // RDNA 3's fragments are twice as large. Loading all of a tile's at once would spill.
      if constexpr (sizeof(typename Atom::A) > 16)
        if (step == K / 2) scheduling_barrier();
      int k = first + step;
      typename Atom::B b[ATOMS_N];
      UNROLL for (int j = 0; j < ATOMS_N; j++) {
        auto at = [&](int row, int c) { return b_tile.from_row(j * 16).at(row, k + c); };
        b[j] = Atom::load_b(at, lane);
      }
      UNROLL for (int i = 0; i < ATOMS_M; i++) {
        auto at = [&](int row, int c) { return a_tile.from_row(i * 16).at(row, k + c); };
        typename Atom::A a = Atom::load_a(at, lane);
        UNROLL for (int j = 0; j < ATOMS_N; j++)
          Atom::multiply_add(accumulators[i][j], a, b[j]);
      }
    }
  }

  template <int SLICES = 1, class Accumulator>
  DEVICE void store(Accumulator* to, int stride, int lane, int slice = 0) const {
    constexpr int ATOMS = ATOMS_M / SLICES;
    UNROLL for (int i = 0; i < ATOMS_M; i++)
      if (i / ATOMS == slice) {
        UNROLL for (int j = 0; j < ATOMS_N; j++) {
          UNROLL for (int e = 0; e < Atom::COUNT; e++) {
            int row = i % ATOMS * 16 + Atom::row(lane, e), column = j * 16 + Atom::column(lane, e);
            to[row * stride + column] = accumulators[i][j].v[e];
          }
        }
      }
  }
};

// NVIDIA's even and odd registers are two banks, and a 16-byte load fills both in turn. So half of
// the multiply-adds would find their accumulator in the bank of their element of B, and wait a
// cycle. Adding zero copies the odd elements, which lets the assembler give them all the other
// bank.
template <class Chunk> DEVICE void avoid_register_bank_conflicts(Chunk&) {}
#ifdef __CUDA_ARCH__
DEVICE void avoid_register_bank_conflicts(Pack<float, 4>& b) { b.v[1] += 0.0f, b.v[3] += 0.0f; }
#endif

// A warp with ordinary multiply-adds, for the types and the cards that have no matrix cores. Eight
// lanes lie side by side along N, so that each load of a chunk is free of bank conflicts.
template <class T, int M, int N> struct SimtMma : SynchronousMma {
  typedef typename AccumulatorOf<T>::Type Accumulator;
  static constexpr int STEP = 16 / sizeof(T), LANES_M = WARP_SIZE / 8;
  static constexpr int THREAD_M = M / LANES_M, THREAD_N = N / 8;
  Accumulator accumulators[THREAD_M][THREAD_N] = {};

  template <int K, class Tile>
  DEVICE void multiply_add(Tile a_tile, Tile b_tile, int first, int lane) {
    // A second step hides the first's loads. With a large tile, AMD's compiler would spill for it.
#ifdef __CUDA_ARCH__
    constexpr int UNROLLED_STEPS = 2;
#else
    constexpr int UNROLLED_STEPS = THREAD_M * THREAD_N >= 64 ? 1 : 2;
#endif
    _Pragma("unroll UNROLLED_STEPS") for (int k = first; k < first + K; k += STEP) {
      Pack<T, STEP> b[THREAD_N];
      UNROLL for (int j = 0; j < THREAD_N; j++) {
        b[j] = load_pack<STEP>(b_tile.at(lane % 8, k, j * 8));
        if constexpr (THREAD_M >= 8) avoid_register_bank_conflicts(b[j]);
      }
      UNROLL for (int i = 0; i < THREAD_M; i++) {
        Pack<T, STEP> a = load_pack<STEP>(a_tile.at(lane / 8, k, i * LANES_M));
        UNROLL for (int e = 0; e < STEP; e++) {
          UNROLL for (int j = 0; j < THREAD_N; j++)
            accumulators[i][j] += widen(a.v[e]) * widen(b[j].v[e]);
        }
      }
    }
  }

  template <int SLICES> DEVICE void store(Accumulator* to, int stride, int lane, int slice) const {
    constexpr int ROWS = THREAD_M / SLICES;
    to += lane / 8 * stride + lane % 8;
    UNROLL for (int i = 0; i < THREAD_M; i++)
      if (i / ROWS == slice) {
        UNROLL for (int j = 0; j < THREAD_N; j++)
          to[i % ROWS * LANES_M * stride + j * 8] = accumulators[i][j];
      }
  }
};
