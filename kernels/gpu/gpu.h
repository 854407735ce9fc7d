// What every GPU kernel starts from, after its architecture's header.
#pragma once

// The index type, signed and unsigned. A generated kernel whose index arithmetic may pass 2**31
// declares 64-bit ones in its own body.
typedef i32 ix;
typedef u32 ux;

#include "scalar.h"

DEVICE float exp_f32(float x) { return expf(x); }
DEVICE float tanh_f32(float x) { return tanhf(x); }
DEVICE float erf_f32(float x) { return erff(x); }
DEVICE float sigmoid_f32(float x) { return fast_reciprocal(1.0f + fast_exp2(x * -1.44269504f)); }

// If either operand is a NaN, so is the result.
#if defined(__CUDA_ARCH__) && !defined(FARM_SIMULATOR)
DEVICE float min_f32(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float max_f32(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#else
DEVICE float min_f32(float a, float b) { return (a < b) | (a != a) ? a : b; }
DEVICE float max_f32(float a, float b) { return (a > b) | (a != a) ? a : b; }
#endif

// Fast math, for results that are stored as fp16. The error is about 1e-6 of the result, or of 1.
DEVICE float fast_div(float a, float b) { return a * fast_reciprocal(b); }
DEVICE float fast_exp(float x) { return fast_exp2(x * 1.44269504f); }
DEVICE float fast_tanh(float x) {
  float far = 1.0f - 2.0f * fast_reciprocal(fast_exp2(x * 2.88539008f) + 1.0f);
  return fabsf(x) < 0.01f ? x : far;
}
// erfc(t) is 2 to the power of a polynomial, which is a minimax fit with an error of 6e-7.
DEVICE float fast_erf(float x) {
  float t = fabsf(x), power = -0.148665627f + t * (0.0295900401f + t * -0.00294415716f);
  power = t * (-1.62788901f + t * (-0.918509365f + t * power));
  return copysignf(1.0f - fast_exp2(power), x);
}

#define ROLLED _Pragma("unroll 1")

// With programmatic dependent launch, a kernel may start before the one in front of it ends. Until
// it has called this, it must touch no global memory but weights.
DEVICE void grid_dependency_sync() {
  await_previous_kernel();
  allow_next_kernel();
}

DEVICE int smaller(int a, int b) { return a < b ? a : b; }

// The grid's threads together ask the cache for a weight, ahead of its use. Only the first blocks
// take part, because a whole grid may have over 2**31 threads.
DEVICE void prefetch_weight(const void* weight, int bytes, int threads) {
  int lines = (bytes + 127) / 128;
  ROLLED for (int line = smaller(block_index(), lines) * threads + thread_index(); line < lines;
                  line += smaller(block_count(), lines) * threads)
    prefetch(static_cast<const char*>(weight) + line * 128);
}

// N neighbouring elements, which move with the widest loads and stores.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T v[N];
};

// Copying a pack as words keeps the compiler from splitting it into its elements.
template <int BYTES> struct Word {
  typedef Pack<u32, BYTES / 4> Type;
};
template <> struct Word<2> {
  typedef u16 Type;
};
template <> struct Word<1> {
  typedef u8 Type;
};

template <int N, class T> DEVICE Pack<T, N> load_pack(const T* from, bool valid = true) {
  typedef typename Word<sizeof(T) * N>::Type Raw;
  union {
    Raw raw;
    Pack<T, N> pack;
  } both = {};
  if (valid) both.raw = *reinterpret_cast<const Raw*>(from);
  return both.pack;
}

// AMD's compiler copies the members of a structure where two branches meet, and a copy must wait
// for the load. It leaves a vector whole.
template <int BYTES, bool = BYTES == 8 || BYTES == 16> struct WholeWord : Word<BYTES> {};
#ifdef __AMDGCN__
template <int BYTES> struct WholeWord<BYTES, true> {
  typedef isa::Native<u32, BYTES / 4> Type;
};
#endif

// `load_pack` in two steps. Only the second, which takes the words apart, waits for the load.
template <int N, class T> DEVICE auto load_words(const T* from, bool valid = true) {
  typename WholeWord<sizeof(T) * N>::Type words = {};
  if (valid) words = *reinterpret_cast<const decltype(words)*>(from);
  return words;
}
template <int N, class T, class Words> DEVICE Pack<T, N> as_pack(Words words) {
  union {
    Words words;
    Pack<T, N> pack;
  } both = {words};
  return both.pack;
}

template <int N, class T> DEVICE void store_pack(T* to, const Pack<T, N>& pack) {
  typedef typename Word<sizeof(T) * N>::Type Raw;
  union {
    Pack<T, N> pack;
    Raw raw;
  } both = {pack};
  *reinterpret_cast<Raw*>(to) = both.raw;
}

// Combines `x` over the THREADS_PER_ROW threads that share a row, and gives all of them the result.
// With several ROWS, neighbouring threads belong to different rows. Where the rows' threads are
// more than a warp, they are the whole block, and each row needs 8 bytes of shared memory for each
// warp.
template <int THREADS_PER_ROW, int ROWS = 1, class T, class Combine>
DEVICE T all_reduce(T x, Combine combine) {
  constexpr int THREADS = THREADS_PER_ROW * ROWS;
  UNROLL for (int step = (THREADS < WARP_SIZE ? THREADS : WARP_SIZE) / 2; step >= ROWS;
                  step /= 2)
    x = combine(x, shuffle_xor(x, step));
  if constexpr (THREADS > WARP_SIZE) {
    T* partial = reinterpret_cast<T*>(shared_memory()) + (u32)thread_index() % ROWS;
    if (thread_index() % WARP_SIZE < ROWS) partial[thread_index() / WARP_SIZE * ROWS] = x;
    barrier();
    x = partial[0];
    UNROLL for (int warp = 1; warp < THREADS / WARP_SIZE; warp++)
      x = combine(x, partial[warp * ROWS]);
    barrier();
  }
  return x;
}

template <int BYTES> struct AtomicWord {
  typedef u32 Type;
};
template <> struct AtomicWord<8> {
  typedef u64 Type;
};

// `*place = change(*place)`, atomically, for a type of any width.
template <class T, class Change> DEVICE void atomic_change(T* place, Change change) {
  typedef typename AtomicWord<sizeof(T)>::Type Raw;
  int at = reinterpret_cast<u64>(place) % sizeof(Raw) / sizeof(T);
  Raw* word = reinterpret_cast<Raw*>(place - at);
  for (Raw seen = *word, expected = ~seen; seen != expected;) {
    union {
      Raw raw;
      T elements[sizeof(Raw) / sizeof(T)];
    } both = {expected = seen};
    both.elements[at] = change(both.elements[at]);
    seen = atomic_cas(word, expected, both.raw);
  }
}
