// The MMA layer for a B of quantised blocks, on NVIDIA's tensor cores. `mma.h` describes the
// members.
//
// It computes the transposed product. The weights are then the instruction's left operand, which
// even wgmma takes from registers, so they are decoded there and never stored.
#pragma once

#include "arch/registers.h"
#include "gpu/gemm/block_main_loop.h"

// Whether the weights can be decoded two at a time in fp16, and still be rounded only once.
template <class B> constexpr bool DECODES_IN_FP16 = false;
template <int K, int BLOCK, int ZERO, int PANEL>
constexpr bool DECODES_IN_FP16<BlockOperand<half, K, 4, BLOCK, ZERO, half, SameZero, PANEL>> =
    0 <= ZERO && ZERO < 256;
template <int K, int BLOCK, int PANEL>
constexpr bool DECODES_IN_FP16<BlockOperand<half, K, 4, BLOCK, 0, half, u8, PANEL>> = true;

// The left operand of one instruction is 16 columns of B by 16 elements of K. Its rows r and r + 8
// stand for neighbouring columns, which a lane loads together.
DEVICE u32 fragment_column(u32 lane) { return lane % WARP_SIZE / 4 * 2; }

// A lane's codes for one such operand: a pair in each eight elements of K, for two columns.
template <class B> class PackedFragment {
  static constexpr int COUNT = DECODES_IN_FP16<B> ? 8 : 2;
  typename B::template Codes<COUNT, 2> codes_[2];

public:
  // For the columns from `first` on, and the elements from `k` on.
  DEVICE void load(const B& b, u32 first, u32 k, u32 lane) {
    UNROLL for (u32 i = 0; i < 2; i++)
      codes_[i] = b.template load<COUNT, 2>(first + fragment_column(lane),
                                            k + i * 8 + lane % 4 * 2 / COUNT * COUNT);
  }

  DEVICE isa::Words<4> decode(const B& b, u32 lane) const {
    isa::Words<4> fragment;
    UNROLL for (u32 i = 0; i < 4; i++)
      fragment.v[i] = decode_pair(b, codes_[i / 2], i % 2, lane % 4);
    return fragment;
  }

private:
  template <class Codes>
  static DEVICE u32 decode_pair(const B& b, const Codes& codes, u32 column, u32 pair) {
    float zero = codes.zero(column);
    if constexpr (DECODES_IN_FP16<B>) {
      // Each half of a word gets the pair's byte, keeps one code of it, and takes the exponent at
      // which that code's lowest bit is worth 1. The halves are then the codes plus 1024 and 64.
      u32 bytes = isa::permute_bytes(codes.words[0].v[column], 0, pair * 0x0101);
      u32 offsets = pack_pair<half>(-1024 - B::ZERO - zero, -64 - B::ZERO - zero);
      u32 steps = isa::add_halves(isa::and_or(bytes, 0x00f0000f, 0x54006400), offsets);
      return isa::multiply_halves(steps, codes.scales.v[column]);
    } else {
      auto weight = [&](int i) { return (b.step(codes, column, i) - zero) * codes.scale(column); };
      return pack_pair<typename B::Element>(weight(0), weight(1));
    }
  }
};

// Stores the four accumulators that a lane has of 8 rows by 16 columns of the result.
DEVICE void store_transposed(float* to, int stride, u32 lane, const float* sums) {
  UNROLL for (u32 e = 0; e < 2; e++)
    store_pack(to + (lane % 4 * 2 + e) * stride + fragment_column(lane),
               Pack<float, 2>{{sums[e], sums[e + 2]}});
}

// A warp, with mma.sync.
template <class T, int M, int N> struct DecodingWarpMma : SynchronousMma {
  typedef MmaAtom<T> Atom;
  static constexpr int ATOMS_M = M / 16, ATOMS_N = N / 16;
  typename Atom::C accumulators[ATOMS_M][ATOMS_N] = {};

  // A's elements count from `first`, and B's from its own start.
  template <int K, class Tile, class B>
  DEVICE void multiply_add(Tile a_tile, const B& b, int first, int lane) {
    UNROLL for (int k = 0; k < K; k += Atom::K) {
      typename Atom::A weights[ATOMS_N];
      UNROLL for (int j = 0; j < ATOMS_N; j++) {
        PackedFragment<B> packed;
        packed.load(b, j * 16, k, lane);
        weights[j] = packed.decode(b, lane);
      }
      UNROLL for (int i = 0; i < ATOMS_M; i++) {
        auto at = [&](int row, int c) { return a_tile.at(row, first + k + c, i * 16); };
        typename Atom::B rows = Atom::load_b(at, lane);
        UNROLL for (int j = 0; j < ATOMS_N; j++)
          Atom::multiply_add(accumulators[i][j], weights[j], rows);
      }
    }
  }

  template <int SLICES> DEVICE void store(float* to, int stride, int lane, int) const {
    static_assert(SLICES == 1);
    UNROLL for (int row = 0; row < M; row += 8) {
      UNROLL for (int j = 0; j < ATOMS_N; j++)
        store_transposed(to + row * stride + j * 16, stride, lane,
                         accumulators[row / 16][j].v + row % 16 / 2);
    }
  }
};
