// What the simulator gives the kernels of every architecture.
#pragma once

#include "arch/math_names.h"
#include "sim/interface.h"

#define KERNEL(threads) extern "C" void
#define RESIDENT_KERNEL(threads, blocks) KERNEL(threads)
#define DEVICE inline
#define DEVICE_LAMBDA
#define UNROLL

#define FARM_UNCHECKED __attribute__((no_sanitize("thread", "signed-integer-overflow")))

using sim::ballot;
using sim::block_count;
using sim::block_index;
using sim::shared_memory;
using sim::thread_index;

// The place in the source tells barriers apart: the optimiser may copy or merge the calls.
inline void barrier(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  sim::barrier(file, line);
}

inline void shared_barrier(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  sim::barrier(file, line);
}
inline void scheduling_barrier() {}

inline void allow_next_kernel() {}
inline void await_previous_kernel() {}
inline void prefetch(const void*) {}

inline int popcount(u64 bits) { return __builtin_popcountll(bits); }

// A product without matrix cores does this twice for each multiplication.
inline float half_to_float(half x) {
#ifdef __F16C__
  using Halves = short __attribute__((vector_size(16)));
  return __builtin_ia32_vcvtph2ps(Halves{static_cast<short>(x.bits)})[0];
#else
  return sim::half_to_float(x.bits);
#endif
}
inline half float_to_half(float x) { return {sim::float_to_half(x)}; }

// Threads change places only at barriers and warp instructions, so these are atomic as they stand.
template <class T> FARM_UNCHECKED T atomic_add(T* address, T value) {
  sim::check<sizeof(T), sim::Access::atomic>(address);
  T old = *address;
  *address = old + value;
  return old;
}

template <class T> FARM_UNCHECKED T atomic_cas(T* address, T expected, T desired) {
  sim::check<sizeof(T), sim::Access::atomic>(address);
  T old = *address;
  if (old == expected) *address = desired;
  return old;
}

extern "C" {
#define FARM_UNARY(name)                                                                           \
  float name##f(float) noexcept;                                                                   \
  double name(double) noexcept;
#define FARM_BINARY(name)                                                                          \
  float name##f(float, float) noexcept;                                                            \
  double name(double, double) noexcept;
FARM_UNARY_MATH(FARM_UNARY)
FARM_BINARY_MATH(FARM_BINARY)
#undef FARM_UNARY
#undef FARM_BINARY
float fmaf(float, float, float) noexcept;
double fma(double, double, double) noexcept;
}

namespace sim {

inline float flush_subnormal(float x) { return fabsf(x) < __FLT_MIN__ ? copysignf(0, x) : x; }

template <int... I> struct Indices {};
template <int N, int... I> struct Count : Count<N - 1, N - 1, I...> {};
template <int... I> struct Count<0, I...> : Indices<I...> {};

template <class... Parameters> struct Signature {
  static constexpr int WORDS = (0 + ... + (sizeof(Parameters) / 8));
  static constexpr int TENSOR_MAPS = (0 + ... + __is_same(Parameters, TensorMap));
  static_assert(((sizeof(Parameters) == 8 || __is_same(Parameters, TensorMap)) && ...),
                "a kernel's parameters are tensor maps, and then others of 8 bytes");

  template <int... I>
  FARM_UNCHECKED static void call(void (*kernel)(), const u64* arguments, Indices<I...>) {
    reinterpret_cast<void (*)(Parameters...)>(kernel)(*reinterpret_cast<const Parameters*>(
        arguments + I + (I < TENSOR_MAPS ? I : TENSOR_MAPS) * (sizeof(TensorMap) / 8 - 1))...);
  }
  FARM_UNCHECKED static void run(void (*kernel)(), const u64* arguments) {
    call(kernel, arguments, Count<sizeof...(Parameters)>{});
  }
};
template <class... Parameters> Signature<Parameters...> signature(void (*)(Parameters...));

// CLUSTER_KERNEL specialises this.
template <class Kernel> constexpr int CLUSTER_BLOCKS = 1;

} // namespace sim

inline float fast_exp2(float x) { return sim::flush_subnormal(exp2f(x)); }
inline float fast_reciprocal(float x) { return sim::flush_subnormal(1 / sim::flush_subnormal(x)); }

// The toolchain writes this after the source, once for each kernel.
#define FARM_ENTRY(name)                                                                           \
  extern "C" __attribute__((visibility("default")))                                                \
  const sim::Entry name##_entry = {decltype(sim::signature(name))::run,                            \
                                   reinterpret_cast<void (*)()>(name),                             \
                                   decltype(sim::signature(name))::WORDS,                          \
                                   decltype(sim::signature(name))::TENSOR_MAPS,                    \
                                   WARP_SIZE,                                                      \
                                   sim::CLUSTER_BLOCKS<struct name##_tag>};

// -fsanitize=thread makes the compiler call these before every access to memory that is not a
// plain local variable. The sanitizer's own library is not linked.
extern "C" {
#define FARM_HOOKS(bytes)                                                                          \
  FARM_UNCHECKED void __tsan_read##bytes(void* address) {                                          \
    sim::check<bytes, sim::Access::read>(address);                                                 \
  }                                                                                                \
  FARM_UNCHECKED void __tsan_write##bytes(void* address) {                                         \
    sim::check<bytes, sim::Access::write>(address);                                                \
  }
FARM_HOOKS(1)
FARM_HOOKS(2)
FARM_HOOKS(4)
FARM_HOOKS(8)
FARM_HOOKS(16)
#undef FARM_HOOKS

FARM_UNCHECKED void __tsan_read_range(void* address, long bytes) {
  sim::check_range(address, bytes, sim::Access::read);
}
FARM_UNCHECKED void __tsan_write_range(void* address, long bytes) {
  sim::check_range(address, bytes, sim::Access::write);
}
FARM_UNCHECKED void __tsan_init() {}
}
