// The instructions that a warp executes together.
//
// A matrix instruction is described as its manual does it, by the place of each matrix element.
// The headers in arch/ go the other way, from a lane to its elements, and share no code with this.
#pragma once

#include "sim/runtime/half.h"
#include "sim/runtime/memory.h"

namespace sim {

template <class Operands> static Operands& operands_of(const Thread& lane) {
  return *static_cast<Operands*>(lane.operands);
}

// Waits for the other lanes, and returns this lane's operands with their results filled in.
template <class Operands, bool (*IS_READY)(Thread*) = nullptr>
static Operands issue(Operands operands) {
  static constexpr Instruction instruction = {Operands::NAME, Operands::execute, IS_READY};
  wait_at(instruction, &operands);
  return operands;
}

struct Ballot {
  static constexpr const char* NAME = "a ballot";
  bool vote;
  u64 result;

  static void execute(Thread* lanes) {
    u64 votes = 0;
    int warp = launch.entry->warp_size;
    for (int i = 0; i < warp; i++)
      votes |= u64{operands_of<Ballot>(lanes[i]).vote} << i;
    for (int i = 0; i < warp; i++)
      operands_of<Ballot>(lanes[i]).result = votes;
  }
};

struct Shuffle {
  static constexpr const char* NAME = "a shuffle";
  u32 word;
  int source;
  u32 result;

  static void execute(Thread* lanes) {
    for (int i = 0; i < launch.entry->warp_size; i++) {
      Shuffle& own = operands_of<Shuffle>(lanes[i]);
      own.result = operands_of<Shuffle>(lanes[own.source]).word;
    }
  }
};

// Lane 8m + r gives the address of row r of matrix m. Word w of that row goes to register m of
// lane 4r + w. With .trans, a column takes the place of a row.
template <bool Transposed> struct LoadMatrices {
  static constexpr const char* NAME = "ldmatrix";
  const u16* row;
  isa::Words<4> result;

  static void execute(Thread* lanes) {
    for (int matrix = 0; matrix < 4; matrix++) {
      auto at = [=](int r, int c) -> u32 {
        if (Transposed) std::swap(r, c);
        return operands_of<LoadMatrices>(lanes[8 * matrix + r]).row[c];
      };
      for (int r = 0; r < 8; r++)
        for (int w = 0; w < 4; w++)
          operands_of<LoadMatrices>(lanes[4 * r + w]).result.v[matrix] =
              at(r, 2 * w) | at(r, 2 * w + 1) << 16;
    }
  }
};

template <bool Transposed> static isa::Words<4> load_matrices(const void* row) {
  check<16, Access::read>(row);
  if (!is_shared(row, 16)) trap("gives ldmatrix an address outside shared memory");
  return issue(LoadMatrices<Transposed>{static_cast<const u16*>(row), {}}).result;
}

// `item` counts elements through a lane's registers, the low half of a register first.
struct Place {
  int lane;
  int item;
};

// PTX ISA: the fragments of mma.m16n8k16 with floating-point types.
struct MmaSync {
  static constexpr const char* NAME = "mma.sync";
  static constexpr int WARP_SIZE = 32, N = 8, K = 16;
  static constexpr Place a(int i, int k) {
    return {4 * (i % 8) + k % 8 / 2, 4 * (k / 8) + 2 * (i / 8) + k % 2};
  }
  static constexpr Place b(int k, int j) { return {4 * j + k % 8 / 2, 2 * (k / 8) + k % 2}; }
  static constexpr Place d(int i, int j) { return {4 * (i % 8) + j / 2, 2 * (i / 8) + j % 2}; }
};

// PTX ISA: the fragments of mma.m16n8k32 with 8-bit integers.
struct MmaSyncBytes : MmaSync {
  static constexpr int K = 32;
  static constexpr Place a(int i, int k) {
    return {4 * (i % 8) + k % 16 / 4, 8 * (k / 16) + 4 * (i / 8) + k % 4};
  }
  static constexpr Place b(int k, int j) { return {4 * j + k % 16 / 4, 4 * (k / 16) + k % 4}; }
};

// CDNA: the MFMA instructions of one 16 x 16 block.
template <int Depth> struct Mfma {
  static constexpr const char* NAME = "v_mfma";
  static constexpr int WARP_SIZE = 64, N = 16, K = Depth, PER_LANE = K / 4;
  static constexpr Place a(int i, int k) { return {16 * (k / PER_LANE) + i, k % PER_LANE}; }
  static constexpr Place b(int k, int j) { return {16 * (k / PER_LANE) + j, k % PER_LANE}; }
  static constexpr Place d(int i, int j) { return {16 * (i / 4) + j, i % 4}; }
};

// RDNA 3, in wave32 mode. Lanes 16 to 31 must repeat the A and B of lanes 0 to 15.
struct WmmaRdna3 {
  static constexpr const char* NAME = "v_wmma";
  static constexpr int WARP_SIZE = 32, N = 16, K = 16;
  static constexpr Place a(int i, int k) { return {i, k}; }
  static constexpr Place b(int k, int j) { return {j, k}; }
  static constexpr Place d(int i, int j) { return {16 * (i % 2) + j, i / 2}; }
};

// RDNA 4, in wave32 mode.
struct WmmaRdna4 {
  static constexpr const char* NAME = "v_wmma";
  static constexpr int WARP_SIZE = 32, N = 16, K = 16;
  static constexpr Place a(int i, int k) { return {16 * (k / 4 % 2) + i, 4 * (k / 8) + k % 4}; }
  static constexpr Place b(int k, int j) { return {16 * (k / 4 % 2) + j, 4 * (k / 8) + k % 4}; }
  static constexpr Place d(int i, int j) { return {16 * (i / 8) + j, i % 8}; }
};

// The same with 8-bit integers, of which a lane has eight consecutive k.
struct WmmaRdna4Bytes : WmmaRdna4 {
  static constexpr Place a(int i, int k) { return {16 * (k / 8) + i, k % 8}; }
  static constexpr Place b(int k, int j) { return {16 * (k / 8) + j, k % 8}; }
};

enum class Format { f32, f16, bf16, i8, u8 };

static Format half_format(bool is_bf16) { return is_bf16 ? Format::bf16 : Format::f16; }
static Format byte_format(bool is_signed) { return is_signed ? Format::i8 : Format::u8; }
static bool is_bytes(Format format) { return format == Format::i8 || format == Format::u8; }

// The format of B, given that of A.
static Format format_of_b(Format format) { return format == Format::u8 ? Format::i8 : format; }

// A float holds a byte exactly, and also the sum of one instruction's products of bytes.
static float element(const void* operand, int item, Format format) {
  if (format == Format::f32) return static_cast<const float*>(operand)[item];
  if (format == Format::i8) return static_cast<const i8*>(operand)[item];
  if (format == Format::u8) return static_cast<const u8*>(operand)[item];
  u16 bits;
  memcpy(&bits, static_cast<const char*>(operand) + 2 * item, 2);
  return decode_operand(bits, format == Format::bf16);
}

static void add_to(float& sum, float products) { sum += products; }
static void add_to(u32& sum, float products) { sum += static_cast<i32>(products); }

template <class Layout, class A, class B, class C> struct MatrixProduct {
  static constexpr const char* NAME = Layout::NAME;
  Format format; // of A
  A a;
  B b;
  C c;

  static void execute(Thread* lanes) {
    if (launch.entry->warp_size != Layout::WARP_SIZE)
      trap("is at %s in a warp of the wrong size", NAME);
    auto in = [=](Place place) -> auto& { return operands_of<MatrixProduct>(lanes[place.lane]); };
    if constexpr (std::is_same_v<Layout, WmmaRdna3>)
      for (int lane = 0; lane < 16; lane++) {
        const MatrixProduct &low = in({lane, 0}), &high = in({lane + 16, 0});
        if (memcmp(&low.a, &high.a, sizeof(A)) || memcmp(&low.b, &high.b, sizeof(B)))
          trap("is at %s with different operands in lanes %d and %d", NAME, lane, lane + 16);
      }

    constexpr int N = Layout::N, K = Layout::K;
    Format format = in({0, 0}).format;
    float b[K][N];
    for (int j = 0; j < N; j++)
#pragma GCC unroll 16
      for (int k = 0; k < K; k++)
        b[k][j] = element(&in(Layout::b(k, j)).b, Layout::b(k, j).item, format_of_b(format));
    for (int i = 0; i < 16; i++) {
      float sum[N] = {};
#pragma GCC unroll 16
      for (int k = 0; k < K; k++) {
        float a = element(&in(Layout::a(i, k)).a, Layout::a(i, k).item, format);
        for (int j = 0; j < N; j++)
          sum[j] += a * b[k][j];
      }
#pragma GCC unroll 16
      for (int j = 0; j < N; j++)
        add_to(in(Layout::d(i, j)).c.v[Layout::d(i, j).item], sum[j]);
    }
  }
};

template <class Layout, class A, class B, class C>
static C multiply_add(Format format, A a, B b, C c) {
  return issue(MatrixProduct<Layout, A, B, C>{format, a, b, c}).c;
}

u64 ballot(bool vote) { return issue(Ballot{vote, 0}).result; }
u32 read_lane(u32 word, int lane) { return issue(Shuffle{word, lane, 0}).result; }

isa::Words<4> ldmatrix_x4(const void* row) { return load_matrices<false>(row); }
isa::Words<4> ldmatrix_x4_trans(const void* row) { return load_matrices<true>(row); }

isa::Floats<4> mma_m16n8k16(bool is_bf16, isa::Words<4> a, isa::Words<2> b, isa::Floats<4> c) {
  return multiply_add<MmaSync>(half_format(is_bf16), a, b, c);
}

isa::Floats<4> mfma_f32_16x16x16(bool is_bf16, isa::Words<2> a, isa::Words<2> b, isa::Floats<4> c) {
  return multiply_add<Mfma<16>>(half_format(is_bf16), a, b, c);
}

// CDNA 2's matrix cores take subnormal 16-bit floats for zero.
isa::Floats<4> mfma_f32_16x16x16_cdna2(bool is_bf16, isa::Words<2> a, isa::Words<2> b,
                                       isa::Floats<4> c) {
  for (u32* word : {&a.v[0], &a.v[1], &b.v[0], &b.v[1]})
    for (int shift : {0, 16})
      if (!(*word >> shift & (is_bf16 ? 0x7f80 : 0x7c00))) *word &= ~(0x7fffu << shift);
  return mfma_f32_16x16x16(is_bf16, a, b, c);
}

isa::Floats<4> mfma_f32_16x16x4_f32(float a, float b, isa::Floats<4> c) {
  return multiply_add<Mfma<4>>(Format::f32, a, b, c);
}

isa::Floats<8> wmma_f32_16x16x16_gfx11(bool is_bf16, isa::Words<8> a, isa::Words<8> b,
                                       isa::Floats<8> c) {
  return multiply_add<WmmaRdna3>(half_format(is_bf16), a, b, c);
}

isa::Floats<8> wmma_f32_16x16x16_gfx12(bool is_bf16, isa::Words<4> a, isa::Words<4> b,
                                       isa::Floats<8> c) {
  return multiply_add<WmmaRdna4>(half_format(is_bf16), a, b, c);
}

isa::Words<4> mma_m16n8k32(bool is_a_signed, isa::Words<4> a, isa::Words<2> b, isa::Words<4> c) {
  return multiply_add<MmaSyncBytes>(byte_format(is_a_signed), a, b, c);
}

isa::Words<4> mfma_i32_16x16x16_i8(isa::Words<1> a, isa::Words<1> b, isa::Words<4> c) {
  return multiply_add<Mfma<16>>(Format::i8, a, b, c);
}

isa::Words<4> mfma_i32_16x16x32_i8(isa::Words<2> a, isa::Words<2> b, isa::Words<4> c) {
  return multiply_add<Mfma<32>>(Format::i8, a, b, c);
}

isa::Words<8> wmma_i32_16x16x16_gfx11(bool is_a_signed, isa::Words<4> a, isa::Words<4> b,
                                      isa::Words<8> c) {
  return multiply_add<WmmaRdna3>(byte_format(is_a_signed), a, b, c);
}

isa::Words<8> wmma_i32_16x16x16_gfx12(bool is_a_signed, isa::Words<2> a, isa::Words<2> b,
                                      isa::Words<8> c) {
  return multiply_add<WmmaRdna4Bytes>(byte_format(is_a_signed), a, b, c);
}

} // namespace sim
