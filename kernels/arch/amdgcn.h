// All that only hipRTC can compile. The simulator has sim/amdgcn.h in its place.
#pragma once

#include "arch/math_names.h"
#include "arch/types.h"

// Functions without a qualifier are device functions too, as they are for NVRTC.
#pragma clang force_cuda_host_device begin

#define KERNEL(threads)                                                                            \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads))) void
// The occupancy is stated in waves for each of four SIMDs. It is at least two, so that CDNA keeps
// its accumulators in ordinary registers, where other instructions reach them without a copy.
#define RESIDENT_KERNEL(threads, blocks)                                                           \
  KERNEL(threads)                                                                                  \
  __attribute__((amdgpu_waves_per_eu(                                                              \
      threads * blocks < 8 * WARP_SIZE ? 2 : threads * blocks / WARP_SIZE / 4)))
#define DEVICE __attribute__((always_inline)) inline
#define DEVICE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
// Protected, so that its address needs no relocation and no load.
#define FARM_DEVICE_DATA __attribute__((device, visibility("protected")))

// These come from ROCm's device libraries, which hipRTC links.
extern "C" __attribute__((const)) unsigned long __ockl_get_num_groups(u32 axis);

#define FARM_UNARY(name)                                                                           \
  extern "C" __attribute__((const)) float __ocml_##name##_f32(float);                              \
  extern "C" __attribute__((const)) double __ocml_##name##_f64(double);                            \
  static DEVICE float name##f(float x) { return __ocml_##name##_f32(x); }                          \
  static DEVICE double name(double x) { return __ocml_##name##_f64(x); }
#define FARM_BINARY(name)                                                                          \
  extern "C" __attribute__((const)) float __ocml_##name##_f32(float, float);                       \
  extern "C" __attribute__((const)) double __ocml_##name##_f64(double, double);                    \
  static DEVICE float name##f(float x, float y) { return __ocml_##name##_f32(x, y); }              \
  static DEVICE double name(double x, double y) { return __ocml_##name##_f64(x, y); }
FARM_UNARY_MATH(FARM_UNARY)
FARM_BINARY_MATH(FARM_BINARY)
#undef FARM_UNARY
#undef FARM_BINARY

static DEVICE float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
static DEVICE double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

DEVICE float half_to_float(half x) { return __builtin_bit_cast(_Float16, x); }
DEVICE half float_to_half(float x) { return __builtin_bit_cast(half, static_cast<_Float16>(x)); }

DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int block_index() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE int block_count() { return __ockl_get_num_groups(0); }

// s_barrier alone orders no memory access.
DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// A barrier that orders only LDS accesses, and so leaves loads from global memory in flight.
DEVICE void shared_barrier() {
#ifdef __GFX12__
  asm volatile("s_wait_dscnt 0\n s_barrier_signal -1\n s_barrier_wait -1" ::: "memory");
#else
  asm volatile("s_waitcnt lgkmcnt(0)\n s_barrier" ::: "memory");
#endif
}

// The instruction scheduler moves nothing across this.
DEVICE void scheduling_barrier() { __builtin_amdgcn_sched_barrier(0); }

DEVICE void allow_next_kernel() {}
DEVICE void await_previous_kernel() {}
DEVICE void prefetch(const void*) {}

extern __attribute__((shared, aligned(128))) char dynamic_shared[];
DEVICE char* shared_memory() { return dynamic_shared; }

DEVICE u64 ballot(bool vote) {
#ifdef __GFX9__
  return __builtin_amdgcn_ballot_w64(vote);
#else
  return __builtin_amdgcn_ballot_w32(vote);
#endif
}
DEVICE int popcount(u64 bits) { return __builtin_popcountll(bits); }

template <class T> DEVICE T atomic_add(T* address, T value) {
  return __hip_atomic_fetch_add(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

template <class T> DEVICE T atomic_cas(T* address, T expected, T desired) {
  __hip_atomic_compare_exchange_strong(address, &expected, desired, __ATOMIC_RELAXED,
                                       __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  return expected;
}

namespace isa {

DEVICE u32 ds_bpermute_b32(int address, u32 word) {
  return __builtin_amdgcn_ds_bpermute(address, word);
}

template <class T, int N> using Native = T __attribute__((ext_vector_type(N)));

template <int N> DEVICE Native<_Float16, 2 * N> native(Words<N> halves) {
  return __builtin_bit_cast(Native<_Float16, 2 * N>, halves);
}
template <int N> DEVICE Native<i16, 2 * N> native_bf16(Words<N> halves) {
  return __builtin_bit_cast(Native<i16, 2 * N>, halves);
}
template <int N> DEVICE Native<float, N> native(Floats<N> floats) {
  return __builtin_bit_cast(Native<float, N>, floats);
}

template <int N> DEVICE Native<i32, N> native_ints(Words<N> words) {
  return __builtin_bit_cast(Native<i32, N>, words);
}

// The compiler would read a structure word by word, and join some of the reads only into
// ds_read2_b32, which has half the bandwidth.
template <class R> DEVICE R lds_read(const void* address) {
  auto words = *static_cast<const Native<u32, sizeof(R) / 4>*>(address);
  return __builtin_bit_cast(R, words);
}
template <class R> DEVICE void lds_write(void* address, R value) {
  *static_cast<R*>(address) = value;
}

// The clang of ROCm 6.3 has no builtin for this.
Native<u32, 4> raw_buffer_load(Native<u32, 4> resource, u32 offset, u32 scalar_offset,
                               u32 cache_policy) __asm("llvm.amdgcn.raw.buffer.load.v4i32");

// The 16 bytes at `offset` in a buffer of `size` bytes, or zeros if that is outside the buffer.
// All lanes name the same buffer.
DEVICE Words<4> buffer_load_b128(const void* buffer, u32 size, u32 offset) {
  // The descriptor's last word: 32-bit data and, on RDNA, the bounds check of a raw buffer.
#if defined(__GFX9__)
  constexpr u32 FORMAT = 0x00020000;
#elif defined(__GFX10__)
  constexpr u32 FORMAT = 0x31014000;
#else
  constexpr u32 FORMAT = 0x31004000;
#endif
  u64 address = reinterpret_cast<u64>(buffer);
  Native<u32, 4> resource = {u32(address), u32(address >> 32) & 0xffff, size, FORMAT};
  return __builtin_bit_cast(Words<4>, raw_buffer_load(resource, offset, 0, 0));
}

#if defined(__GFX9__)
// CDNA 1 has no form of it for bf16.
template <class T> DEVICE Floats<4> mfma_f32_16x16x16(Words<2> a, Words<2> b, Floats<4> c) {
  auto d = native(c);
  if constexpr (IS_BF16<T>)
    d = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(native_bf16(a), native_bf16(b), d, 0, 0, 0);
  else d = __builtin_amdgcn_mfma_f32_16x16x16f16(native(a), native(b), d, 0, 0, 0);
  return __builtin_bit_cast(Floats<4>, d);
}

DEVICE Floats<4> mfma_f32_16x16x4_f32(float a, float b, Floats<4> c) {
  auto d = __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, native(c), 0, 0, 0);
  return __builtin_bit_cast(Floats<4>, d);
}

#if defined(__gfx908__) || defined(__gfx90a__)
DEVICE Words<4> mfma_i32_16x16x16_i8(Words<1> a, Words<1> b, Words<4> c) {
  auto d = __builtin_amdgcn_mfma_i32_16x16x16i8(a.v[0], b.v[0], native_ints(c), 0, 0, 0);
  return __builtin_bit_cast(Words<4>, d);
}
#else
DEVICE Words<4> mfma_i32_16x16x32_i8(Words<2> a, Words<2> b, Words<4> c) {
  long left = __builtin_bit_cast(long, a), right = __builtin_bit_cast(long, b);
  auto d = __builtin_amdgcn_mfma_i32_16x16x32_i8(left, right, native_ints(c), 0, 0, 0);
  return __builtin_bit_cast(Words<4>, d);
}
#endif
#elif defined(__GFX11__)
template <class T> DEVICE Words<8> wmma_i32_16x16x16_gfx11(Words<4> a, Words<4> b, Words<8> c) {
  auto d = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(IS_SIGNED<T>, native_ints(a), true,
                                                      native_ints(b), native_ints(c), false);
  return __builtin_bit_cast(Words<8>, d);
}

template <class T> DEVICE Floats<8> wmma_f32_16x16x16_gfx11(Words<8> a, Words<8> b, Floats<8> c) {
  auto d = native(c);
  if constexpr (IS_BF16<T>)
    d = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(native_bf16(a), native_bf16(b), d);
  else d = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(native(a), native(b), d);
  return __builtin_bit_cast(Floats<8>, d);
}
#elif defined(__GFX12__)
template <class T> DEVICE Words<8> wmma_i32_16x16x16_gfx12(Words<2> a, Words<2> b, Words<8> c) {
  auto d = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(IS_SIGNED<T>, native_ints(a), true,
                                                            native_ints(b), native_ints(c), false);
  return __builtin_bit_cast(Words<8>, d);
}

template <class T> DEVICE Floats<8> wmma_f32_16x16x16_gfx12(Words<4> a, Words<4> b, Floats<8> c) {
  auto d = native(c);
  if constexpr (IS_BF16<T>)
    d = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(native_bf16(a), native_bf16(b), d);
  else d = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(native(a), native(b), d);
  return __builtin_bit_cast(Floats<8>, d);
}
#endif

} // namespace isa
