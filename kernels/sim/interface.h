// What a simulated kernel and the simulator's runtime (sim/runtime/) know of each other.
#pragma once

#include "arch/types.h"

namespace sim {

// A library of kernels exports one of these, as NAME_entry, for each kernel.
struct Entry {
  void (*run)(void (*kernel)(), const u64* arguments);
  void (*kernel)();
  int words;       // of all its parameters
  int tensor_maps; // Its first parameters are these.
  int warp_size;
  int cluster; // blocks in each
};

// As `compiler/runtime/sim.py` encodes it. Axes start with the innermost.
struct TensorMap {
  u64 address;
  u64 strides[4]; // in bytes, from axis 1 on
  int rank, is_im2col;
  int sizes[5];
  int box[5]; // for im2col: channels and pixels
  int lower_corner[3], upper_corner[3], window_strides[3];
};
static_assert(sizeof(TensorMap) == 128);

#pragma GCC visibility push(default)

enum class Access { read, write, atomic };

// Constant for as long as a thread lives.
__attribute__((const)) int thread_index();
__attribute__((const)) int block_index();
__attribute__((const)) int block_count();
__attribute__((const)) char* shared_memory();

void barrier(const char* file, int line);

// Comes before each access to memory. The second form is for one that need not be aligned.
template <int Bytes, Access> __attribute__((visibility("default"))) void check(const void* address);
void check_range(const void* address, u64 bytes, Access);

// Adds one lane's part in an LDS instruction to the count of bank conflicts.
void note_lds_access(const void* address, int bytes, Access);

__attribute__((const)) float half_to_float(u16 bits);
__attribute__((const)) u16 float_to_half(float value);

// Instructions that the whole warp executes together.
u64 ballot(bool vote);
u32 read_lane(u32 word, int lane);
isa::Words<4> ldmatrix_x4(const void* row);
isa::Words<4> ldmatrix_x4_trans(const void* row);
isa::Floats<4> mma_m16n8k16(bool is_bf16, isa::Words<4> a, isa::Words<2> b, isa::Floats<4> c);
isa::Floats<4> mfma_f32_16x16x16(bool is_bf16, isa::Words<2> a, isa::Words<2> b, isa::Floats<4> c);
isa::Floats<4> mfma_f32_16x16x16_cdna2(bool is_bf16, isa::Words<2> a, isa::Words<2> b,
                                       isa::Floats<4> c);
isa::Floats<4> mfma_f32_16x16x4_f32(float a, float b, isa::Floats<4> c);
isa::Floats<8> wmma_f32_16x16x16_gfx11(bool is_bf16, isa::Words<8> a, isa::Words<8> b,
                                       isa::Floats<8> c);
isa::Floats<8> wmma_f32_16x16x16_gfx12(bool is_bf16, isa::Words<4> a, isa::Words<4> b,
                                       isa::Floats<8> c);

// These multiply 8-bit integers, and their B is signed.
isa::Words<4> mma_m16n8k32(bool is_a_signed, isa::Words<4> a, isa::Words<2> b, isa::Words<4> c);
isa::Words<4> mfma_i32_16x16x16_i8(isa::Words<1> a, isa::Words<1> b, isa::Words<4> c);
isa::Words<4> mfma_i32_16x16x32_i8(isa::Words<2> a, isa::Words<2> b, isa::Words<4> c);
isa::Words<8> wmma_i32_16x16x16_gfx11(bool is_a_signed, isa::Words<4> a, isa::Words<4> b,
                                      isa::Words<8> c);
isa::Words<8> wmma_i32_16x16x16_gfx12(bool is_a_signed, isa::Words<2> a, isa::Words<2> b,
                                      isa::Words<8> c);

void wgmma_fence();
void wgmma_m64k32(bool is_a_signed, int n, u32* sums, u64 a, u64 b);
void wgmma_m64k16(bool is_bf16, int n, float* sums, u64 a, u64 b);
void wgmma_overwrite(bool is_bf16, int n, float* sums, u64 a, u64 b);
void wgmma_from_registers(bool is_bf16, int n, float* sums, const isa::Words<4>* a, u64 b);
void wgmma_transposed_b(bool is_bf16, int n, float* sums, const isa::Words<4>* a, u64 b);
void wgmma_commit_group();
void wgmma_wait_group(int pending);

void cluster_barrier();
void setmaxnreg(int registers);
void mbarrier_init(u64* barrier, int arrivals);
void mbarrier_arrive_expect_tx(u64* barrier, int bytes);
void mbarrier_arrive_at(u64* barrier, int rank);
void mbarrier_wait(u64* barrier, int parity);
void tma_load(void* to, const TensorMap& map, u64* barrier, int blocks, int rank, const int* at,
              const u16* tap);

void cp_async_16(void* shared, const void* global, int source_bytes);
void cp_async_commit_group();
void cp_async_wait_group(int pending);

#pragma GCC visibility pop

} // namespace sim
