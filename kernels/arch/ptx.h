// All that only NVRTC can compile. The simulator has sim/ptx.h in its place.
#pragma once

#include "arch/types.h"

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
// The compiler keeps to few enough registers for `blocks` blocks to share a multiprocessor.
#define RESIDENT_KERNEL(threads, blocks)                                                           \
  extern "C" __global__ void __launch_bounds__(threads, blocks)
#define DEVICE __device__ __forceinline__
#define DEVICE_LAMBDA
#define UNROLL _Pragma("unroll")

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }
DEVICE void barrier() { __syncthreads(); }
DEVICE void shared_barrier() { __syncthreads(); }
DEVICE void scheduling_barrier() {}
// A barrier for the whole block, which each warp may reach at a different place in the code.
DEVICE void barrier_between_roles() { asm volatile("barrier.sync 1;" ::: "memory"); }

// Hopper's swizzled tiles must start at a multiple of 1024.
DEVICE char* shared_memory() {
  extern __shared__ __align__(__CUDA_ARCH__ == 900 ? 1024 : 128) char dynamic_shared[];
  return dynamic_shared;
}

// Where its launch permits it, a kernel may start while the one before it is still running.
#if __CUDA_ARCH__ >= 900
DEVICE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
DEVICE void allow_next_kernel() {}
DEVICE void await_previous_kernel() {}
#endif

DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// NVRTC still declares a ballot of its own, which no card since Volta has.
#define ballot warp_ballot
DEVICE u64 ballot(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE int popcount(u64 bits) { return __popcll(bits); }

template <class T> DEVICE T atomic_add(T* address, T value) { return atomicAdd(address, value); }
template <class T> DEVICE T atomic_cas(T* address, T expected, T desired) {
  return atomicCAS(address, expected, desired);
}

DEVICE float half_to_float(half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

DEVICE half float_to_half(float x) {
  half y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

namespace isa {

DEVICE u32 shuffle_word(u32 word, int lane) { return __shfl_sync(~0u, word, lane); }
DEVICE u32 shuffle_xor_word(u32 word, int mask) { return __shfl_xor_sync(~0u, word, mask); }

// `x & mask | bits` in one instruction. The compiler makes two of it if both are constants.
DEVICE u32 and_or(u32 x, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}
// Each hexadecimal digit of `selector` picks one of the eight bytes of `low` and `high`.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  return __byte_perm(low, high, selector);
}

// Arithmetic on the two fp16 numbers of a word.
DEVICE u32 add_halves(u32 x, u32 y) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}
DEVICE u32 multiply_halves(u32 x, half factor) {
  asm("{.reg .b32 both; mov.b32 both, {%1, %1}; mul.rn.f16x2 %0, %0, both;}"
      : "+r"(x)
      : "h"(factor.bits));
  return x;
}

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE void cp_async_16(void* shared, const void* global, int source_bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(shared)), "l"(global), "r"(source_bytes)
               : "memory");
}

DEVICE void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending> DEVICE void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

DEVICE Words<4> ldmatrix_x4(const void* row) {
  Words<4> d;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(d.v[0]), "=r"(d.v[1]), "=r"(d.v[2]), "=r"(d.v[3])
               : "r"(shared_address(row))
               : "memory");
  return d;
}

DEVICE Words<4> ldmatrix_x4_trans(const void* row) {
  Words<4> d;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(d.v[0]), "=r"(d.v[1]), "=r"(d.v[2]), "=r"(d.v[3])
               : "r"(shared_address(row))
               : "memory");
  return d;
}

// A matrix instruction on operands of the type T. Their PTX types go between `name` and the rest.
#define FARM_MATRIX_ASM(T, name, ...)                                                              \
  if constexpr (IS_BF16<T>) asm volatile(name ".bf16.bf16" __VA_ARGS__);                           \
  else asm volatile(name ".f16.f16" __VA_ARGS__)

template <class T> DEVICE Floats<4> mma_m16n8k16(Words<4> a, Words<2> b, Floats<4> c) {
  FARM_MATRIX_ASM(
      T, "mma.sync.aligned.m16n8k16.row.col.f32",
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(c.v[0]),
      "+f"(c.v[1]), "+f"(c.v[2]), "+f"(c.v[3]) : "r"(a.v[0]), "r"(a.v[1]), "r"(a.v[2]), "r"(a.v[3]),
      "r"(b.v[0]), "r"(b.v[1]));
  return c;
}

// The same for an A of the 8-bit type T, and a signed B.
#define FARM_BYTE_MATRIX_ASM(T, name, ...)                                                         \
  if constexpr (IS_SIGNED<T>) asm volatile(name ".s8.s8" __VA_ARGS__);                             \
  else asm volatile(name ".u8.s8" __VA_ARGS__)

template <class T> DEVICE Words<4> mma_m16n8k32(Words<4> a, Words<2> b, Words<4> c) {
  FARM_BYTE_MATRIX_ASM(
      T, "mma.sync.aligned.m16n8k32.row.col.s32",
      ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+r"(c.v[0]),
      "+r"(c.v[1]), "+r"(c.v[2]), "+r"(c.v[3]) : "r"(a.v[0]), "r"(a.v[1]), "r"(a.v[2]), "r"(a.v[3]),
      "r"(b.v[0]), "r"(b.v[1]));
  return c;
}

} // namespace isa
